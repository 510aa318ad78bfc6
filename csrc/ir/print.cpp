// The graph as text, for logs and messages.
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string_view>

#include "ir/leaves.h"
#include "ir/sizes.h"

namespace oge {
namespace {

template <class Items, class Show>
std::string joined(const Items& items, const Show& show, const char* separator = ", ") {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + show(item);
  return text;
}

struct ShowAttribute {
  std::string operator()(const std::string& text) const { return '"' + text + '"'; }
  template <class T>
  std::string operator()(const std::vector<T>& items) const {
    return "[" + joined(items, *this) + "]";
  }
  template <class T>
  std::string operator()(T number) const {
    std::ostringstream out;
    out << number;
    return out.str();
  }
};

bool isLiteral(const Node& node) { return node.op == &prim::constant && node.has("value"); }

std::string reference(Expr x) {
  if (!x) return "None";
  const Node& node = x.node();
  if (isLiteral(node)) return std::visit(ShowAttribute{}, node.attributes.at("value"));
  const std::string name = "%" + std::to_string(node.id);
  return node.outputs.size() == 1 ? name : name + "." + std::to_string(x.value()->index);
}

std::string showSize(Expr size) {
  if (size.is(prim::size_of) && size.node()[0].is(prim::input)) {
    return size.node()[0].node().text(
        ("axis" + std::to_string(size.node().integer("axis"))).c_str());
  }
  if (!size.is(prim::polynomial)) return reference(size);
  const auto showTerm = [](const Term& term) {
    std::string factors = joined(term.factors, showSize, "*");
    if (factors.empty()) return std::to_string(term.coefficient);
    return term.coefficient == 1 ? factors : std::to_string(term.coefficient) + "*" + factors;
  };
  return joined(termsOf(size.node()), showTerm, " + ");
}

std::string declaration(Expr x) {
  return reference(x) + ": " + nameOf(x.dtype()) + toString(x.shape());
}

void print(std::ostream& out, const Exprs& results, const Block* block, const std::string& indent) {
  for (const Node* node : schedule(results, block)) {
    if (isLiteral(*node) || node->op == &prim::parameter) continue;
    out << indent << joined(node->outputs, declaration) << " = " << node->op->name << "("
        << joined(node->inputs, reference) << ")";
    for (const auto& [name, value] : node->attributes) {
      out << " " << name << "=" << std::visit(ShowAttribute{}, value);
    }
    out << "\n";
    for (const Block* inner : node->blocks) {
      out << indent << "  block(" << joined(inner->parameters, declaration) << "):\n";
      print(out, inner->results, inner, indent + "    ");
    }
  }
  out << indent << "return " << joined(results, reference) << "\n";
}

}  // namespace

std::string toString(const Shape& shape) { return "[" + joined(shape, showSize) + "]"; }

std::string toString(const Program& program) {
  std::ostringstream out;
  print(out, program.outputs, Builder::current().root(), "");
  return out.str();
}

Program logged(const char* pass, Program program) {
  const char* setting = std::getenv("ONNX_GRAD_EXT_LOG");  // NOLINT(concurrency-mt-unsafe)
  if (setting != nullptr && *setting != '\0' && std::string_view(setting) != "0") {
    std::cerr << "onnx_grad_ext: after " << pass << '\n' << toString(program) << '\n';
  }
  return program;
}

}  // namespace oge
