// A call is opened before it runs, when its arguments are read, and closed after it, when its rule
// is applied and compared with the real results. Nothing is heard in between.
//
//   y = x.view(n, -1)     announced: item 0 of argument 1 is n            (rehearsal.h)
//                         open:      aten::view(x, [5, -1]) becomes view(x, [n, -1])
//                         close:     y stands for reshape(x, [n, numel(x) / n])
//
// If the rule needs a constant where it got such a number, the example's value is used and assumed.
// If it refuses for any other reason, the results are poison.
#include "frontends/eager/calls.h"

#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <exception>
#include <optional>

#include "backends/aten/tensors.h"
#include "frontends/eager/bindings.h"
#include "frontends/eager/concrete_call.h"
#include "frontends/eager/samples.h"
#include "ops/table.h"
#include "primitives/all.h"

namespace oge {
namespace {

thread_local CallListener* innermostListener = nullptr;

void flattenTensors(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor()) tensors.push_back(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) flattenTensors(item, tensors);
}

bool readsANumber(const std::string& name) {
  return name == "aten::item" || name == "aten::_local_scalar_dense" || name == "aten::is_nonzero";
}

/// Calls that give a plain answer from the elements of their tensors.
bool comparesElements(const std::string& name) {
  return name == "aten::equal" || name == "aten::allclose";
}

/// Some schemas, such as dropout's, do not say that the result may be the argument itself.
void markUndeclaredAlias(Call& call, const Variable* source) {
  // In x.view_as(x), only the first is looked at.
  bool found = false;
  for (auto& [name, argument] : call.arguments) {
    if (argument.written) continue;
    argument.aliased = !found && argument.variable == source;
    found = found || argument.aliased;
  }
}

/// Whether the call copies a tensor just if that does not lie in memory in order.
bool copiesIfNeeded(const Call& call) {
  return call.name == "aten::reshape" || call.name == "aten::reshape_as" ||
         call.name == "aten::flatten" || call.name == "aten::ravel" ||
         call.name == "aten::contiguous";
}

/// Whether it is contiguous, and would be if its dynamic sizes were not 1.
bool liesInOrder(const at::Tensor& tensor, Expr value) {
  int64_t stride = 1;
  for (int64_t axis = tensor.dim() - 1; axis >= 0; --axis) {
    if (tensor.stride(axis) != stride && value.size(axis).integer() != 1) return false;
    stride *= tensor.size(axis);
  }
  return true;
}

/// Whether a reshape has not copied, perhaps only because a dynamic size is 1 in the example. It is
/// then taken for a copy.
bool sharesByLuck(const Call& call, const at::Tensor& source, Expr value) {
  if (!copiesIfNeeded(call)) return false;
  bool degenerate = false;
  for (int64_t axis = 0; axis < source.dim(); ++axis) {
    degenerate = degenerate || (!value.size(axis).integer() && source.size(axis) == 1);
  }
  return degenerate && !liesInOrder(source, value);
}

/// Autocast casts an operator's floating operands to the dtype that its result then has.
void castOperands(Argument& argument, DType dtype, Functionaliser& functionaliser) {
  for (Argument& item : argument.items) castOperands(item, dtype, functionaliser);
  if (argument.variable == nullptr || argument.written || argument.value.weak()) return;
  const Expr value = functionaliser.read(argument.variable);
  if (isFloating(value.dtype()) && value.dtype() != DType::Double && value.dtype() != dtype) {
    argument.variable = functionaliser.create(cast(value, dtype));
  }
}

bool isAutocast(const c10::FunctionSchema& schema, const at::Tensor& result) {
  if (!result.defined() || !result.is_floating_point() || result.scalar_type() == at::kDouble ||
      !at::autocast::is_autocast_available(result.device().type()) ||
      !at::autocast::is_autocast_enabled(result.device().type())) {
    return false;
  }
  const auto handle = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  if (!handle) return false;
  // The calls that a composite makes are cast too, out of the recorder's sight.
  const bool isComposite =
      !schema.hasAnyAliasInfo() &&
      handle->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  return isComposite ||
         handle->hasKernelForDispatchKey(
             at::autocast::get_autocast_dispatch_key_from_device_type(result.device().type()));
}

bool isPointwise(const c10::FunctionSchema& schema) {
  const auto handle = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  return handle && handle->hasTag(at::Tag::pointwise);
}

}  // namespace

struct CallListener::OpenCall : at::ObserverContext {
  explicit OpenCall(c10::FunctionSchema called) : schema(std::move(called)) {}

  CallListener* listener = nullptr;
  c10::FunctionSchema schema;
  Call call;
  Origin origin;
  bool gradMode = at::GradMode::is_enabled();
  bool followed = false;
  int exceptions = std::uncaught_exceptions();
  Arguments inputs;
  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> written;
  std::optional<Refusal> refusal;
  /// The call with the example's numbers, and the conditions under which that is the same call.
  std::optional<Call> fixed;
  Exprs fixedIf;
  size_t drawsBefore = 0;
  uint64_t firstNode = at::sequence_number::peek();
};

Type unknownTypeOf(const at::Tensor& tensor) {
  const auto dtype = fromScalarTypeCode(static_cast<int64_t>(tensor.scalar_type()));
  return {dtype.value_or(DType::Float), Shape(tensor.dim())};
}

/// A whole number may become a loop's count, and passes choose their forms by the example's.
void noteCount(Expr value, const at::Tensor& tensor) {
  if (!isSizeLike(value) || !tensor.is_cpu() || !value.value()->levels.empty() ||
      Builder::current().block() != Builder::current().root() || exampleOf(value)) {
    return;
  }
  const int64_t count = *tensor.const_data_ptr<int64_t>();
  if (count > 0 && count <= INT32_MAX && !tensor.is_neg()) value.value()->example = count;
}

void matchExample(Expr value, const at::Tensor& tensor) {
  bool matches = value.dtype() == toDType(tensor.scalar_type()) && value.rank() == tensor.dim();
  for (int64_t axis = 0; matches && axis < value.rank(); ++axis) {
    const int64_t real = tensor.sizes()[axis];
    // In a block, a real tensor may be from another step, or may only stand in.
    if (Builder::current().block() != Builder::current().root()) {
      const Recorder* recorder = Recorder::current();
      matches = value.size(axis).integer().value_or(real) == real ||
                (recorder != nullptr && recorder->hasPlaceholders);
      if (!exampleOf(value.size(axis))) value.size(axis).value()->example = real;
      continue;
    }
    matches = exampleOf(value.size(axis)).value_or(real) == real;
    if (matches) value.size(axis).value()->example = real;
  }
  if (matches) return noteCount(value, tensor);
  refuse(std::string("its rule gives ") + nameOf(value.dtype()) + toString(value.shape()) +
             " where PyTorch gives " + nameOf(toDType(tensor.scalar_type())) +
             toString(toShape(tensor.sizes().vec())),
         "This use of the operator is not supported: please report it, and write the call another "
         "way meanwhile.");
}

CallListener::CallListener(Recorder& recorder)
    : recorder_(recorder),
      outer_(std::exchange(innermostListener, this)),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(beforeCall, afterCall)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {}

CallListener::~CallListener() {
  at::removeCallback(callback_);
  innermostListener = outer_;
}

// PyTorch swallows what these two callbacks throw, so each hands its faults to the recorder.
std::unique_ptr<at::ObserverContext> CallListener::beforeCall(const at::RecordFunction& function) {
  CallListener* self = innermostListener;
  auto schema = self != nullptr && self->listening_ ? function.operator_schema() : std::nullopt;
  // Fake tensors have no values, and cannot be asked for their sizes.
  using Modes = c10::impl::TorchDispatchModeTLS;
  if (!schema || Modes::get_mode(c10::impl::TorchDispatchModeKey::FAKE)) return nullptr;
  auto call = std::make_unique<OpenCall>(std::move(*schema));
  call->listener = self;
  self->failed_.reset();
  self->setListening(false);
  ++self->openCalls_;
  try {
    // A boxed call shows its whole stack.
    const size_t count = call->schema.arguments().size();
    self->open(*call, function.inputs().slice(function.inputs().size() - count));
  } catch (const Refusal& refusal) {
    call->refusal = refusal;
  } catch (const std::exception& error) {
    call->refusal = Refusal(call->origin, error.what(), "");
  }
  return call;
}

void CallListener::afterCall(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  auto& call = static_cast<OpenCall&>(*context);
  try {
    if (std::uncaught_exceptions() == call.exceptions) {
      const c10::ArrayRef<c10::IValue> outputs = function.outputs();
      const size_t count = std::min(outputs.size(), call.schema.returns().size());
      call.listener->close(call, outputs.slice(outputs.size() - count));
    } else if (call.followed && call.listener->recorder_.bindings().savepoint != nullptr) {
      call.listener->failed_ = std::make_unique<OpenCall>(call);
    }
  } catch (const Refusal& refusal) {
    call.listener->recorder_.fail(refusal);
  } catch (const std::exception& error) {
    call.listener->recorder_.fail(Refusal(call.origin, error.what(), ""));
  }
  --call.listener->openCalls_;
  call.listener->setListening(true);
}

std::vector<std::pair<Variable*, at::Tensor>> CallListener::placeholders(const std::string& op) {
  const std::unique_ptr<OpenCall> call = std::move(failed_);
  if (!call || call->call.name != op || call->refusal || !call->written.empty() ||
      !hasRule(call->call)) {
    return {};
  }
  for (const c10::Argument& result : call->schema.returns()) {
    if (result.type()->kind() != c10::TypeKind::TensorType) return {};
  }
  const at::Tensor first = call->tensors.empty() ? at::Tensor() : call->tensors.front();
  if (first.defined() && at::autocast::is_autocast_enabled(first.device().type())) return {};
  const bool isView = !copiesIfNeeded(call->call) || liesInOrder(first, recorder_.valueOf(first));
  if (isView && first.defined() && call->schema.arguments().front().alias_info() != nullptr) {
    markUndeclaredAlias(call->call, recorder_.bindings().find(first));
  }
  const OriginScope scope(call->origin);
  const auto notes = call->call.notes = std::make_shared<Call::Notes>();
  call->call.exampleResults = call->schema.returns().size();
  std::vector<std::pair<Variable*, at::Tensor>> found;
  try {
    const std::vector<Argument> made =
        recorder_.functionaliser().call(call->call, call->gradMode, [&](size_t) { return isView; });
    for (const Argument& result : made) {
      if (result.variable == nullptr) return {};
      const Expr value = recorder_.functionaliser().read(result.variable);
      // Python would read a constant's elements from the zeros.
      if ((value.value()->varies & ~unsigned{kWithWeights}) == 0) return {};
      std::vector<int64_t> sizes;
      for (const Expr size : value.shape()) sizes.push_back(size.integer().value_or(1));
      if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; })) return {};
      const at::TensorOptions options(first.defined() ? first.device() : at::Device(at::kCPU));
      found.emplace_back(result.variable,
                         at::zeros(sizes, options.dtype(toScalarType(value.dtype()))));
    }
    squeezes_.follow(call->call, isPointwise(call->schema), made, recorder_.assumptions());
  } catch (const Refusal&) {
    return {};
  }
  for (const auto& [holds, reason] : notes->assumed) recorder_.assumptions().add(holds, reason);
  return found;
}

void CallListener::willUse(const Variable* tensor) const {
  if (openCalls_ == 0) squeezes_.fixRank(tensor, recorder_.assumptions());
}

Argument CallListener::convert(const c10::IValue& value, OpenCall& call) {
  Argument argument;
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    call.tensors.push_back(tensor);
    argument.variable = recorder_.variableOf(tensor);
    try {
      recorder_.assumptions().willUse(argument.variable);
    } catch (const Refusal& refusal) {
      recorder_.fail(refusal);
    }
    argument.value =
        argument.variable->state.value.asWeak(tensor.unsafeGetTensorImpl()->is_wrapped_number());
  } else if (value.isBool()) {
    argument.value = value.toBool();
  } else if (value.isInt()) {
    argument.value = value.toInt();
  } else if (value.isDouble()) {
    argument.value = value.toDouble();
  } else if (value.isComplexDouble()) {
    argument.value = toNumber(value.toComplexDouble());
  } else if (value.isString()) {
    argument.text = value.toStringRef();
  } else if (value.isDevice()) {
    argument.text = value.toDevice().str();
  } else if (value.isList()) {
    argument.isList = true;
    for (const c10::IValue& item : value.toListRef()) argument.items.push_back(convert(item, call));
  } else if (!value.isNone() && !value.isTensor() && !value.isGenerator()) {
    refuse("it has an argument of type " + value.tagKind());
  }
  return argument;
}

void CallListener::refuseReading(c10::ArrayRef<const c10::IValue> inputs) {
  for (const c10::IValue& input : inputs) {
    if (!input.isTensor() || recorder_.bindings().find(input.toTensor()) == nullptr) continue;
    const unsigned varies = recorder_.valueOf(input.toTensor()).value()->varies;
    if ((varies & ~unsigned{kWithWeights}) == 0) continue;
    recorder_.fail(Refusal(recorder_.originOf(""),
                           "a value that depends on the inputs is used as a plain number here",
                           "Keep it a tensor, and compute with PyTorch's operators."));
  }
}

void CallListener::placeNumbers(OpenCall& call, const Places& places) {
  call.fixed = call.call;
  for (const auto& [position, item, tensor] : places.places) {
    Argument& whole = call.call.arguments.at(position).second;
    Argument& argument = item ? whole.items.at(*item) : whole;
    const Expr number = reshape(stopGradient(recorder_.valueOf(tensor)), {});
    const bool checkable = !isInexact(number.dtype()) && (number.value()->varies & kAtRandom) == 0;
    if (!checkable) call.fixed.reset();
    const Expr placed = cast(number, argument.value.dtype());
    if (call.fixed) call.fixedIf.push_back(eq(placed, argument.value));
    argument.value = placed.asWeak();
    if (argument.variable != nullptr) argument.variable = recorder_.functionaliser().create(placed);
  }
}

void CallListener::open(OpenCall& call, c10::ArrayRef<const c10::IValue> inputs) {
  const std::string& name = call.schema.name();
  // Whoever announces a call answers for the numbers that its binding reads.
  if (readsANumber(name) || comparesElements(name)) {
    if (!announced) refuseReading(inputs);
    return;
  }
  // torch.tensor(data) fills its result by hand, and hides that from tracers. It becomes a
  // constant.
  if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Tracer) ||
      name.starts_with("profiler::")) {
    return;
  }
  // As in torch.load: the tensor becomes a constant when it is first used.
  if (name == "aten::set_" && !announced && inputs.size() > 1 && inputs[1].isStorage() &&
      recorder_.bindings().releaseFor(inputs[0].toTensor(), inputs[1].toStorage())) {
    return;
  }
  call.followed = true;
  call.origin = recorder_.originOf(name);
  const OriginScope scope(call.origin);
  Builder::current().defaultFloat = toDType(c10::get_default_dtype_as_scalartype());
  call.call.name = name;
  call.inputs.assign(inputs.begin(), inputs.end());
  call.call.overload = call.schema.overload_name();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const c10::AliasInfo* alias = call.schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite()) flattenTensors(inputs[i], call.written);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const c10::Argument& declared = call.schema.arguments()[i];
    Argument argument = convert(inputs[i], call);
    argument.written = declared.alias_info() != nullptr && declared.alias_info()->isWrite();
    argument.isOut = declared.is_out();
    call.call.arguments.emplace_back(declared.name(), std::move(argument));
  }
  const bool resizes = name == "aten::resize_" || name == "aten::resize_as_";
  if (resizes || name.starts_with("aten::as_strided")) {
    const at::Tensor& self = inputs[0].toTensor();
    if (resizes) {
      const Variable* variable = recorder_.variableOf(self);
      call.call.arguments.emplace_back("alone", Argument()).second.value =
          variable->parent == nullptr &&
          (numel(variable->state.value.shape()).integer() == 0 || self.storage().use_count() == 1);
    }
    call.call.arguments.emplace_back("in_order", Argument()).second.value =
        self.storage_offset() == 0 &&
        (self.numel() == 0 || liesInOrder(self, recorder_.valueOf(self)));
  }
  if (name == "aten::linalg_lstsq" && !call.call.has("driver") && !inputs[0].toTensor().is_cpu()) {
    call.call.arguments.back().second.text = "gels";
  }
  if (announced && announced->op == name) placeNumbers(call, *std::exchange(announced, {}));
  for (const at::Tensor& tensor : call.written) recorder_.bindings().noteWrite(tensor);
  if (const Observer* observer = Observer::current()) call.drawsBefore = observer->draws().size();
}

std::vector<Argument> CallListener::follow(OpenCall& call, const std::vector<at::Tensor>& results) {
  if (call.refusal) throw Refusal(*call.refusal);
  for (const at::Tensor& tensor : call.written) recorder_.bindings().checkWritable(tensor);
  // What is a view is read off the real tensors: reshape() and to() may or may not copy.
  const auto sharedWith = [](const at::Tensor& result, const at::Tensor& tensor) {
    return storageOf(result) != nullptr && storageOf(result) == storageOf(tensor);
  };
  at::Tensor source;
  for (const at::Tensor& tensor : call.tensors) {
    const auto shares = [&](const at::Tensor& result) { return sharedWith(result, tensor); };
    if (!source.defined() && std::any_of(results.begin(), results.end(), shares)) source = tensor;
  }
  if (source.defined() && sharesByLuck(call.call, source, recorder_.valueOf(source)))
    source.reset();
  if (source.defined() && call.written.empty()) {
    markUndeclaredAlias(call.call, recorder_.bindings().find(source));
  }
  if (!results.empty() && isAutocast(call.schema, results.front())) {
    for (auto& [name, argument] : call.call.arguments) {
      if (!name.starts_with("running_")) {
        castOperands(argument, toDType(results.front().scalar_type()), recorder_.functionaliser());
      }
    }
  }
  call.call.exampleResults = results.size();
  const RealCall real(call.call, call.inputs, results);
  const auto notes = call.call.notes = std::make_shared<Call::Notes>();
  std::vector<Argument> made = recorder_.functionaliser().call(
      call.call, call.gradMode,
      [&](size_t i) { return i < results.size() && sharedWith(results[i], source); });
  expect(made.size() >= results.size(), "a rule gives all of its operator's results");
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || made[i].variable == nullptr) continue;
    matchExample(recorder_.functionaliser().read(made[i].variable), results[i]);
  }
  if (script::Memory* memory = recorder_.memoryOfBlocks()) {
    for (const at::Tensor& x : call.written)
      memory->didWrite(recorder_.bindings().find(x), call.gradMode);
  }
  squeezes_.follow(call.call, isPointwise(call.schema), made, recorder_.assumptions());
  for (const auto& [holds, reason] : notes->assumed) recorder_.assumptions().add(holds, reason);
  return made;
}

std::vector<Argument> CallListener::followOrFixNumbers(OpenCall& call,
                                                       const std::vector<at::Tensor>& results) {
  try {
    return follow(call, results);
  } catch (const Refusal&) {
    if (!call.fixed || call.fixedIf.empty()) throw;
  }
  call.call = *call.fixed;
  std::vector<Argument> made = follow(call, results);
  for (const Expr holds : call.fixedIf) {
    recorder_.assumptions().add(holds, "the call has the example's numbers");
  }
  return made;
}

void CallListener::noteSharing(const OpenCall& call, const at::Tensor& result,
                               const Variable* made) {
  if (!copiesIfNeeded(call.call) || made == nullptr || made->parent != nullptr) return;
  const at::Tensor& source = call.tensors.front();
  Expr apart = true;
  for (const Expr size : recorder_.valueOf(source).shape()) {
    if (!size.integer()) apart = apart & ne(size, 1);
  }
  if (apart.integer()) return;
  recorder_.assumptions().mayShare(recorder_.variableOf(source), made, apart,
                                   storageOf(result) != storageOf(source));
}

void CallListener::noteRandomness(const OpenCall& call, const std::vector<Argument>& made) {
  const Observer* observer = Observer::current();
  if (observer == nullptr || observer->draws().size() == call.drawsBefore) return;
  const Call::Notes& notes = *call.call.notes;
  const bool isLayer = !notes.masks.empty();
  // Of these calls, `self` only lends its sizes.
  const bool selfCounts = call.call.name == "aten::multinomial" ||
                          call.call.name == "aten::_standard_gamma" ||
                          call.call.name == "aten::_sample_dirichlet" ||
                          (call.call.name == "aten::bernoulli" && !call.call.has("p"));
  unsigned parameters = 0;
  for (const auto& [name, argument] : call.call.arguments) {
    const bool counts = isLayer ? name.ends_with('p') : name != "self" || selfCounts;
    if (counts && argument.value) parameters |= argument.value.value()->varies;
  }
  // A number that changes with the sizes changes the values too.
  if ((parameters & kWithSizes) != 0 && call.call.name != "aten::randperm") parameters |= kWithData;
  const Exprs samples = isLayer || made.empty() ? notes.masks : notes.results;
  if (recorder_.bindings().savepoint != nullptr) {
    // A block is copied, so its samples cannot be replaced later. Python has made sure that a
    // seeded generator is no older than the block.
    const bool isNew =
        made.size() == 1 && made[0].variable != nullptr && !call.call.name.ends_with('_');
    if (!isNew || isLayer || parameters != 0 || observer->draws().size() != call.drawsBefore + 1)
      return;
    Expr& value = made[0].variable->state.value;
    if (samples == Exprs{value}) value = fixedIfSeeded(value, observer->draws().back());
    return;
  }
  try {
    recorder_.samples().note(samples, observer->draws(), call.drawsBefore, parameters,
                             recorder_.assumptions());
  } catch (const Refusal& refusal) {
    recorder_.fail(refusal);
  }
}

void CallListener::noteCut(const OpenCall& call, const std::vector<Argument>& made) {
  if (call.gradMode || !c10::AutogradState::get_tls_state().get_fw_grad_mode() ||
      call.call.name.starts_with("aten::detach") || call.call.name.ends_with("_like") ||
      call.call.name.starts_with("aten::new_")) {
    return;
  }
  Exprs operands;
  for (const at::Tensor& tensor : call.tensors) {
    if (tensor.requires_grad()) operands.push_back(recorder_.valueOf(tensor));
  }
  for (const Argument& result : made) {
    if (operands.empty() || result.variable == nullptr) continue;
    const Expr value = result.variable->state.value;
    if (isInexact(value.dtype())) recorder_.cuts.push_back({value, operands});
  }
}

void CallListener::poisonResults(const OpenCall& call, const std::vector<at::Tensor>& results,
                                 const Refusal& refusal) {
  Functionaliser& functionaliser = recorder_.functionaliser();
  Exprs operands;
  for (const at::Tensor& tensor : call.tensors) {
    Variable* variable = recorder_.bindings().find(tensor);
    if (variable != nullptr && call.gradMode) operands.push_back(functionaliser.read(variable));
  }
  for (const at::Tensor& tensor : call.written) {
    // The tensor may be a view that has no rule, and so is not known to be one.
    for (Variable* variable : recorder_.bindings().ownersOf(tensor)) {
      const Type type = typeOf(functionaliser.read(variable));
      functionaliser.write(variable, poison(refusal, {type}, operands).front(), call.gradMode);
    }
  }
  for (const at::Tensor& result : results) {
    if (!result.defined()) continue;
    Variable* known = recorder_.bindings().find(result);
    if (known != nullptr && functionaliser.read(known).rank() == result.dim()) continue;
    Variable* variable =
        functionaliser.create(poison(refusal, {unknownTypeOf(result)}, operands).front());
    recorder_.bindings().bindExisting(result, variable);
  }
}

void CallListener::close(OpenCall& call, c10::ArrayRef<c10::IValue> outputs) {
  if (!call.followed) return;
  const OriginScope scope(call.origin);
  std::vector<at::Tensor> results;
  for (const c10::IValue& output : outputs) flattenTensors(output, results);
  if (std::ranges::any_of(results,
                          [](const at::Tensor& y) { return y.defined() && y.is_nested(); })) {
    refuse("ONNX has no nested tensors", "Pad the tensors to one size, and use a mask.");
  }
  // A question about a tensor's type, or a check, neither gives nor changes a tensor.
  if (results.empty() && call.written.empty()) return;
  try {
    const std::vector<Argument> made = followOrFixNumbers(call, results);
    if (!results.empty()) noteSharing(call, results.front(), made.front().variable);
    // The rule's gradient stands for that of any Function inside the operator.
    if (!call.call.name.starts_with("aten::") && hasRule(call.call)) {
      recorder_.bindings().noteUnseen(call.firstNode, at::sequence_number::peek());
    }
    noteRandomness(call, made);
    noteCut(call, made);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].defined()) continue;
      // Where to() or contiguous() returns its argument, that is still one tensor to autograd.
      const bool unchanged =
          call.written.empty() && recorder_.bindings().find(results[i]) != nullptr;
      if (unchanged && made[i].variable != nullptr) {
        const Expr before = recorder_.valueOf(results[i]);
        if (made[i].variable->state.value.shape() == before.shape()) continue;
        // At other sizes the call would not be a no-op, as with broadcast_tensors.
        for (int64_t axis = 0; axis < before.rank(); ++axis) {
          recorder_.assumptions().add(
              eq(before.size(axis), made[i].variable->state.value.size(axis)),
              call.call.name + " does not broadcast");
        }
      } else if (made[i].variable != nullptr) {
        recorder_.bind(results[i], made[i].variable);
      } else {
        const Refusal missing(call.origin, "its result " + std::to_string(i) + " is not supported",
                              "");
        poisonResults(call, {results[i]}, missing);
      }
    }
  } catch (const Refusal& refusal) {
    poisonResults(call, results, refusal);
  }
  // Autograd's edges are noted now: the tensor may be gone when a hook on it is called.
  for (const at::Tensor& result : results) {
    if (result.defined() && result.requires_grad() && call.gradMode) recorder_.variableOf(result);
  }
}

}  // namespace oge
