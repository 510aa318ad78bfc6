// A dynamic number is a scalar tensor, which PyTorch's argument parser reads as a plain number
// before it calls the operator. For `x.view(n, -1)`, the listener sees:
//
//   aten::item(n)              n *escapes*: its value leaves the graph
//   aten::view(x, [5, -1])     the stash says that the 5 was n, so the escape is *taken* back
//
// For `range(n)` it sees only the first. The next call, or the end of the recording, then finds an
// escape that nothing took, and the export is refused, since the 5 may have gone anywhere.
//
// A later call must not take an escape that was meant for something else, as in
// `k = int(n); x.view(n, k)`. So each escape notes the Python *instruction* that caused it, which
// Recorder::instruction gets from _record/origin.py, and only a call from that same instruction can
// take it. An instruction that only formats text is reported as kMakesText, and nothing escapes.
#include "frontends/eager/calls.h"

#include <ATen/autocast_mode.h>

#include <exception>
#include <optional>

#include "backends/aten/tensors.h"
#include "frontends/eager/bindings.h"
#include "frontends/eager/concrete_call.h"
#include "ops/table.h"
#include "primitives/all.h"

namespace oge {
namespace {

thread_local CallListener* innermost = nullptr;

/// What Recorder::instruction gives while a number only goes into a string.
constexpr uint64_t kMakesText = 1;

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

/// Whether a reshape has not copied, perhaps only because a dynamic size is 1 in the example. It is
/// then taken for a copy. If a later write makes the difference, the self-check shows it.
bool sharesByLuck(const Call& call, const at::Tensor& source, Expr value) {
  if (call.name != "aten::reshape" && call.name != "aten::reshape_as" &&
      call.name != "aten::flatten" && call.name != "aten::ravel") {
    return false;
  }
  bool degenerate = false;
  bool dense = true;
  int64_t stride = 1;
  for (int64_t axis = source.dim() - 1; axis >= 0; --axis) {
    const bool dynamic = !value.size(axis).integer();
    degenerate = degenerate || (dynamic && source.size(axis) == 1);
    dense = dense && (source.stride(axis) == stride || (!dynamic && source.size(axis) == 1));
    stride *= source.size(axis);
  }
  return degenerate && !dense;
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
  return handle &&
         handle->hasKernelForDispatchKey(
             at::autocast::get_autocast_dispatch_key_from_device_type(result.device().type()));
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
};

Type unknownTypeOf(const at::Tensor& tensor) {
  const auto dtype = fromScalarTypeCode(static_cast<int64_t>(tensor.scalar_type()));
  return {dtype.value_or(DType::Float), Shape(tensor.dim())};
}

void matchExample(Expr value, const at::Tensor& tensor) {
  bool matches = value.dtype() == toDType(tensor.scalar_type()) && value.rank() == tensor.dim();
  for (int64_t axis = 0; matches && axis < value.rank(); ++axis) {
    const int64_t real = tensor.sizes()[axis];
    matches = exampleOf(value.size(axis)).value_or(real) == real;
    if (matches) value.size(axis).value()->example = real;
  }
  if (matches) return;
  refuse(std::string("its rule gives ") + nameOf(value.dtype()) + toString(value.shape()) +
             " where PyTorch gives " + nameOf(toDType(tensor.scalar_type())) +
             toString(toShape(tensor.sizes().vec())),
         "This use of the operator is not supported: please report it, and write the call another "
         "way meanwhile.");
}

CallListener::CallListener(Recorder& recorder, Stash& stash)
    : recorder_(recorder),
      stash_(stash),
      outer_(std::exchange(innermost, this)),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(beforeCall, afterCall)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {}

CallListener::~CallListener() {
  at::removeCallback(callback_);
  innermost = outer_;
}

void CallListener::setListening(bool on) {
  listening_ = on;
  stash_.setTracing(on);
}

// PyTorch swallows what these two callbacks throw, so each hands its faults to the recorder.
std::unique_ptr<at::ObserverContext> CallListener::beforeCall(const at::RecordFunction& function) {
  CallListener* self = innermost;
  auto schema = self != nullptr && self->listening_ ? function.operator_schema() : std::nullopt;
  if (!schema) return nullptr;
  auto call = std::make_unique<OpenCall>(std::move(*schema));
  call->listener = self;
  self->setListening(false);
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
    }
  } catch (const Refusal& refusal) {
    call.listener->recorder_.fail(refusal);
  } catch (const std::exception& error) {
    call.listener->recorder_.fail(Refusal(call.origin, error.what(), ""));
  }
  call.listener->setListening(true);
}

Argument CallListener::convert(const c10::IValue& value, OpenCall& call) {
  Argument argument;
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    call.tensors.push_back(tensor);
    argument.variable = recorder_.variableOf(tensor);
    argument.value =
        argument.variable->state.value.asWeak(tensor.unsafeGetTensorImpl()->is_wrapped_number());
  } else if (value.isBool()) {
    argument.value = value.toBool();
  } else if (value.isInt()) {
    argument.value = value.toInt();
  } else if (value.isDouble()) {
    argument.value = value.toDouble();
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

void CallListener::restoreNumber(const at::Tensor& tensor, Argument& argument) {
  const uint64_t instruction = recorder_.instruction ? recorder_.instruction() : 0;
  const auto given = [&](const Escape& escape) {
    return escape.tensor.is_same(tensor) && escape.instruction == instruction;
  };
  const auto found = std::find_if(escapes_.begin(), escapes_.end(), given);
  if (found == escapes_.end()) return;
  if (found->value.value()->varies != 0) {
    const Expr number = reshape(stopGradient(found->value), {});
    argument.value = cast(number, argument.value.dtype()).asWeak();
  }
}

void CallListener::restoreNumbers(const std::string& name, Argument& argument) {
  std::vector<at::Tensor> tensors;
  if (argument.isList && !argument.items.empty() && argument.items.front().variable == nullptr) {
    tensors = stash_.takeList(name, argument.items.size());
    // For int[2] and the like, one number stands for all.
    if (const at::Tensor one = stash_.takeNumber(name); one.defined())
      tensors.assign(tensors.size(), one);
    for (size_t i = 0; i < tensors.size(); ++i) restoreNumber(tensors[i], argument.items[i]);
  } else if (argument.value && argument.variable == nullptr) {
    tensors = {stash_.takeNumber(name)};
    if (!tensors[0].defined() && name == "self") tensors = {stash_.takeNumber("input")};
    restoreNumber(tensors[0], argument);
  }
  taken_.insert(taken_.end(), tensors.begin(), tensors.end());
}

void CallListener::reportEscapes() {
  const uint64_t instruction = recorder_.instruction ? recorder_.instruction() : 0;
  bool untaken = false;
  for (const Escape& escape : escapes_) {
    const auto same = [&](const at::Tensor& tensor) { return tensor.is_same(escape.tensor); };
    if (escape.instruction == instruction && std::any_of(taken_.begin(), taken_.end(), same))
      continue;
    untaken = true;
    const unsigned varies = escape.value.value()->varies & ~unsigned{kWithWeights};
    if (varies == kWithSizes) {
      recorder_.fail(
          Refusal(escape.origin,
                  "a size that is declared dynamic is used as a plain number here, as by "
                  "int(), float(), range() or a list's index",
                  "Compute with the size itself (for example n // 2, or torch.arange(n)), "
                  "script the loop, or do not declare that axis dynamic."));
    } else if (varies != 0) {
      recorder_.fail(Refusal(
          escape.origin, "a value that depends on the inputs is used as a plain number here",
          "Keep it a tensor (torch.where can replace a branch), or script the code."));
    }
  }
  if (untaken) stash_.clear();
  escapes_.clear();
  taken_.clear();
}

void CallListener::open(OpenCall& call, c10::ArrayRef<const c10::IValue> inputs) {
  const std::string& name = call.schema.name();
  if (readsANumber(name) || comparesElements(name)) {
    const uint64_t instruction = recorder_.instruction ? recorder_.instruction() : 0;
    if (instruction == kMakesText) return;
    for (const c10::IValue& input : inputs) {
      if (!input.isTensor() || recorder_.bindings().find(input.toTensor()) == nullptr) continue;
      const Expr value = recorder_.valueOf(input.toTensor());
      escapes_.push_back({input.toTensor(), value, recorder_.originOf(""), instruction});
    }
    return;
  }
  // torch.tensor(data) fills its result by hand, and hides that from tracers. It becomes a
  // constant.
  if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Tracer) ||
      name.starts_with("profiler::")) {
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
    if (!escapes_.empty()) restoreNumbers(declared.name(), argument);
    call.call.arguments.emplace_back(declared.name(), std::move(argument));
  }
  if (name.starts_with("aten::as_strided")) {
    const at::Tensor& self = inputs[0].toTensor();
    call.call.arguments.emplace_back("in_order", Argument()).second.value =
        self.is_contiguous() && self.storage_offset() == 0;
  }
  if (!escapes_.empty()) reportEscapes();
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
  std::vector<Argument> made = recorder_.functionaliser().call(
      call.call, call.gradMode,
      [&](size_t i) { return i < results.size() && sharedWith(results[i], source); });
  expect(made.size() >= results.size(), "a rule gives all of its operator's results");
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || made[i].variable == nullptr) continue;
    matchExample(recorder_.functionaliser().read(made[i].variable), results[i]);
  }
  return made;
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
    if (Variable* variable = recorder_.bindings().find(tensor)) {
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
  // A question about a tensor's type, or a check, neither gives nor changes a tensor.
  if (results.empty() && call.written.empty()) return;
  try {
    const std::vector<Argument> made = follow(call, results);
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
          recorder_.assume(eq(before.size(axis), made[i].variable->state.value.size(axis)),
                           call.call.name + " does not broadcast, as in the example");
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
