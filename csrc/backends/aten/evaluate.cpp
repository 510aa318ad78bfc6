#include "backends/aten/evaluate.h"

#include <ATen/core/grad_mode.h>

#include <unordered_map>

#include "backends/aten/plan.h"
#include "ir/error.h"

namespace oge {
namespace {

using Kind = Instruction::Kind;
using Values = std::vector<c10::IValue>;

class Machine {
 public:
  using Prepare = std::function<at::Tensor(const StoredTensor&)>;

  /// `prepare` gives the value of a stored tensor. For a large one on the CPU it is called at each
  /// use, so that there is never a second copy of all weights.
  Machine(const Plan& plan, at::Device device, Prepare prepare)
      : plan_(plan),
        prepare_(std::move(prepare)),
        registers_(plan.types.size()),
        owners_(plan.types.size()),
        large_(plan.types.size()) {
    constexpr size_t kLargeBytes = 256 << 10;
    registers_[plan.device] = device;
    for (const StoredTensor& stored : plan.stored) {
      if (device.is_cpu() && stored.tensor.nbytes() >= kLargeBytes) {
        large_[stored.where] = &stored;
      } else {
        registers_[stored.where] = prepare_(stored);
      }
    }
    findLastUses(plan.main);
  }

  Values run(const Routine& routine, Values arguments) {
    assign(routine.parameters, std::move(arguments));
    for (const Instruction& instruction : routine.instructions) {
      assign(instruction.outputs, execute(instruction));
      if (const auto dead = lastUses_.find(&instruction); dead != lastUses_.end()) {
        for (Register where : dead->second) registers_[where] = c10::IValue();
      }
    }
    return read(routine.results);
  }

 private:
  /// Returns the outer registers that the routine uses. Those live to the end of its instruction.
  Registers findLastUses(const Routine& routine) {
    std::unordered_map<Register, const Instruction*> last;
    for (Register parameter : routine.parameters) owners_[parameter] = &routine;
    for (const Instruction& instruction : routine.instructions) {
      for (Register input : instruction.inputs) last[input] = &instruction;
      for (const Routine& inner : instruction.routines) {
        for (Register used : findLastUses(inner)) last[used] = &instruction;
      }
      for (Register output : instruction.outputs) {
        owners_[output] = &routine;
        last[output] = &instruction;
      }
    }
    for (Register result : routine.results) last[result] = nullptr;
    Registers outer;
    for (const auto& [where, user] : last) {
      if (owners_[where] != &routine) {
        outer.push_back(where);
      } else if (user != nullptr) {
        lastUses_[user].push_back(where);
      }
    }
    return outer;
  }

  Values read(const Registers& registers) const {
    Values values;
    values.reserve(registers.size());
    for (Register where : registers) {
      values.push_back(large_[where] != nullptr ? prepare_(*large_[where]) : registers_[where]);
    }
    return values;
  }

  void assign(const Registers& registers, Values values) {
    for (size_t i = 0; i < registers.size(); ++i)
      registers_[registers[i]] = std::move(values.at(i));
  }

  Values execute(const Instruction& instruction) {
    Values values = read(instruction.inputs);
    switch (instruction.kind) {
      case Kind::Literal:
        return {instruction.literal};
      case Kind::List: {
        c10::impl::GenericList list(plan_.types[instruction.outputs[0]]->containedType(0));
        for (c10::IValue& item : values) list.push_back(std::move(item));
        return {list};
      }
      case Kind::Check:
        if (values[0].toBool()) return {};
        throw FailedCheck(*instruction.origin, instruction.literal.toStringRef(), "");
      case Kind::If:
        return run(instruction.routines[values[0].toBool() ? 0 : 1], {});
      case Kind::Loop:
        return repeat(instruction.routines[0], std::move(values));
      case Kind::Call:
        break;
    }
    try {
      instruction.op->getOperation()(values);
    } catch (const c10::Error& error) {
      throw Refusal(*instruction.origin,
                    "its graph fails in " + instruction.op->schema().name() + ": " +
                        error.what_without_backtrace(),
                    "");
    }
    return values;
  }

  Values repeat(const Routine& body, Values values) {
    const int64_t count = values[0].toInt();
    // The condition comes first among the results, and the step among the parameters.
    values.erase(values.begin());
    for (int64_t step = 0; step < count && values[0].toBool(); ++step) {
      values[0] = step;
      values = run(body, std::move(values));
    }
    values.erase(values.begin());
    return values;
  }

  const Plan& plan_;
  Prepare prepare_;
  Values registers_;
  std::vector<const Routine*> owners_;
  std::vector<const StoredTensor*> large_;
  std::unordered_map<const Instruction*, Registers> lastUses_;
};

}  // namespace

std::vector<at::Tensor> evaluate(const Program& program, const std::vector<at::Tensor>& inputs,
                                 at::Device device, bool inDouble,
                                 const std::function<at::Tensor(const at::Tensor&)>& change) {
  const at::NoGradGuard noGrad;
  expect(inputs.size() == program.inputs.size(), "a program is given all of its inputs");
  const Plan plan = makePlan(program, {.inDouble = inDouble});
  const auto converted = [&](const at::Tensor& x) {
    const bool widen = inDouble && (x.is_floating_point() || x.is_complex());
    return x.to(device, widen ? at::promote_types(x.scalar_type(), at::kDouble) : x.scalar_type());
  };
  Machine machine(plan, device, [&](const StoredTensor& stored) {
    return converted(change && !stored.name.empty() ? change(stored.tensor) : stored.tensor);
  });
  Values arguments;
  for (const at::Tensor& input : inputs) arguments.emplace_back(converted(input.detach()));
  std::vector<at::Tensor> outputs;
  for (const c10::IValue& output : machine.run(plan.main, std::move(arguments))) {
    outputs.push_back(output.toTensor());
  }
  return outputs;
}

}  // namespace oge
