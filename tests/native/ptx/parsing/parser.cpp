// Turns the text of a module into kernels, and gives each of their registers, constants and variables a place.
#include <cstring>
#include <set>

#include "../memory/global_memory.h"
#include "../program.h"
#include "tokens.h"

namespace ptx {
namespace {

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// A variable or a parameter, such as `.align 16 .b8 table[64]`.
struct Variable {
  std::string name;
  size_t element_bytes = 1;
  size_t elements = 1;  // or 0 for dynamic shared memory
  size_t alignment = 1;

  size_t bytes() const { return element_bytes * elements; }

  // Adds it to a space of which `used` bytes are taken, and returns its offset there.
  size_t place(size_t& used) const {
    const size_t offset = round_up(used, std::max(alignment, element_bytes));
    used = offset + bytes();
    return offset;
  }
};

Variable parse_variable(Tokens& tokens) {
  Variable variable;
  while (tokens.peek().starts_with('.')) {
    const std::string word = tokens.take();
    const bool is_type = std::isdigit(word[2]);
    if (is_type) variable.element_bytes = std::stoi(word.substr(2)) / 8;
    if (word == ".align") variable.alignment = tokens.take_number();
  }
  variable.name = tokens.take();
  if (tokens.accept("[")) {
    variable.elements = tokens.is_at_number() ? tokens.take_number() : 0;
    tokens.expect("]");
  }
  return variable;
}

// What a module declares outside its kernels.
struct ModuleVariables {
  std::map<std::string, uint64_t> global_addresses;
  std::set<std::string> dynamic_shared_names;
};

class KernelParser {
 public:
  KernelParser(Tokens& tokens, const ModuleVariables& variables)
      : tokens_(tokens),
        dynamic_shared_names_(variables.dynamic_shared_names),
        addresses_(variables.global_addresses) {}

  // Reads from just after `.entry` to the kernel's last brace.
  Kernel parse() {
    kernel_.name = tokens_.take();
    parse_parameters();
    parse_launch_bounds();
    do {
      parse_line();
    } while (!scopes_.empty());
    kernel_.shared_bytes = round_up(kernel_.shared_bytes, 16);
    return std::move(kernel_);
  }

 private:
  // The registers between a pair of braces.
  struct Scope {
    std::map<std::string, bool> is_wide;  // by name, or by the prefix of a range of names such as %r<40>
    std::map<std::string, Register> placed;
  };

  void parse_parameters() {
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      const Variable variable = parse_variable(tokens_);
      const size_t offset = variable.place(kernel_.parameter_bytes);
      kernel_.parameters.push_back({offset, variable.bytes()});
      addresses_[variable.name] = offset;
      tokens_.accept(",");
    }
  }

  void parse_launch_bounds() {
    while (tokens_.peek() != "{") {
      if (tokens_.take() != ".maxntid") continue;
      kernel_.max_threads = tokens_.take_number();
      while (tokens_.accept(",")) kernel_.max_threads *= tokens_.take_number();
    }
  }

  void parse_line() {
    if (tokens_.accept("{")) {
      scopes_.emplace_back();
    } else if (tokens_.accept("}")) {
      scopes_.pop_back();
    } else if (tokens_.accept(".loc")) {
      source_.file = tokens_.take_number();
      source_.line = tokens_.take_number_and_end_line();
    } else if (tokens_.accept(".reg")) {
      parse_registers();
    } else if (tokens_.accept(".shared")) {
      const Variable variable = parse_variable(tokens_);
      addresses_[variable.name] = kSharedStart + variable.place(kernel_.shared_bytes);
    } else if (tokens_.accept(".local")) {
      const Variable variable = parse_variable(tokens_);
      addresses_[variable.name] = variable.place(kernel_.local_bytes);
    } else if (tokens_.accept(".pragma")) {
      tokens_.skip_past(";");
    } else if (!tokens_.accept(";")) {
      parse_statement_or_label();
    }
  }

  void parse_registers() {
    const bool is_wide = tokens_.take().ends_with("64");
    do {
      scopes_.back().is_wide[tokens_.take()] = is_wide;
      if (tokens_.accept("<")) tokens_.skip_past(">");
    } while (tokens_.accept(","));
  }

  void parse_statement_or_label() {
    Statement statement{.source = source_};
    if (tokens_.accept("@")) statement.guard = parse_operand();
    statement.name = tokens_.take();
    if (tokens_.accept(":")) {
      kernel_.labels[statement.name] = kernel_.statements.size();
      return;
    }
    split_name(statement);
    while (!tokens_.accept(";")) {
      statement.operands.push_back(statement.opcode == "bra" ? Operand{.label = tokens_.take()} : parse_operand());
      tokens_.accept(",");
    }
    kernel_.statements.push_back(std::move(statement));
  }

  static void split_name(Statement& statement) {
    size_t dot = statement.name.find('.');
    statement.opcode = statement.name.substr(0, dot);
    while (dot != std::string::npos) {
      const size_t start = dot + 1;
      dot = statement.name.find('.', start);
      statement.modifiers.push_back(statement.name.substr(start, dot - start));
    }
  }

  Operand parse_operand() {
    Operand operand{.is_negated = tokens_.accept("!")};
    if (tokens_.accept("{")) {
      operand.registers = parse_values(",");
      tokens_.expect("}");
    } else if (tokens_.accept("[")) {
      operand.registers = {parse_value()};
      if (tokens_.accept("+")) operand.offset = tokens_.take_number();
      tokens_.expect("]");
    } else {
      operand.registers = parse_values("|");
    }
    return operand;
  }

  std::vector<Register> parse_values(std::string_view separator) {
    std::vector<Register> values;
    do {
      values.push_back(parse_value());
    } while (tokens_.accept(separator));
    return values;
  }

  // Returns the register that holds a number, a variable's address, or a register of that name.
  Register parse_value() {
    if (tokens_.is_at_number()) return constant(tokens_.take_number());
    const std::string name = tokens_.take();
    if (name == "_") return {};
    if (const std::optional<Register> declared = find_declared(name)) return *declared;
    if (dynamic_shared_names_.contains(name)) return place_once(kernel_.special_registers[kDynamicShared], true);
    if (addresses_.contains(name)) return constant(addresses_[name]);
    return place_once(kernel_.special_registers[name], true);
  }

  std::optional<Register> find_declared(const std::string& name) {
    const std::string prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      for (const std::string& declared : {name, prefix}) {
        if (scope->is_wide.contains(declared)) return place_once(scope->placed[name], scope->is_wide[declared]);
      }
    }
    return std::nullopt;
  }

  Register constant(uint64_t value) { return place_once(kernel_.constants[value], true); }

  // Gives a register its planes, unless it has them already.
  Register place_once(Register& known, bool is_wide) {
    if (known.first_word == 0) {
      known = {kernel_.words, is_wide};
      kernel_.words += is_wide ? 2 * kLanes : kLanes;
    }
    return known;
  }

  Tokens& tokens_;
  const std::set<std::string>& dynamic_shared_names_;
  std::map<std::string, uint64_t> addresses_;  // of variables, each within its own space
  Kernel kernel_;
  std::vector<Scope> scopes_;
  SourceLine source_;
};

// Reads a variable in global memory, and allocates it with its initial values.
void parse_global(Tokens& tokens, ModuleVariables& variables) {
  const Variable variable = parse_variable(tokens);
  const uint64_t address = global_memory.allocate(variable.bytes());
  variables.global_addresses[variable.name] = address;
  std::memset(global_memory.find(address, variable.bytes()), 0, variable.bytes());
  if (!tokens.accept("=")) return;
  tokens.accept("{");
  for (uint64_t element = address; tokens.is_at_number(); element += variable.element_bytes) {
    const uint64_t value = tokens.take_number();
    std::memcpy(global_memory.find(element, variable.element_bytes), &value, variable.element_bytes);
    tokens.accept(",");
  }
  tokens.accept("}");
  tokens.expect(";");
}

void parse_file_name(Tokens& tokens, Module& module) {
  const int number = tokens.take_number();
  const std::string quoted = tokens.take();
  const size_t start = quoted.find_last_of("\"/", quoted.size() - 2) + 1;
  module.files[number] = quoted.substr(start, quoted.size() - 1 - start);
}

}  // namespace

Module parse(std::string_view text) {
  Tokens tokens(text);
  Module module;
  ModuleVariables variables;
  while (!tokens.peek().empty()) {
    const std::string word = tokens.take();
    if (word == ".target") {
      module.architecture = std::stoi(tokens.take().substr(std::strlen("sm_")));
    } else if (word == ".file") {
      parse_file_name(tokens, module);
    } else if (word == ".entry") {
      const std::string name(tokens.peek());
      module.kernels[name] = KernelParser(tokens, variables).parse();
    } else if (word == ".shared") {
      const Variable variable = parse_variable(tokens);
      if (variable.elements != 0) throw Fault("unsupported: static shared memory outside a kernel");
      variables.dynamic_shared_names.insert(variable.name);
    } else if (word == ".global") {
      parse_global(tokens, variables);
    } else if (word == ".func") {
      throw Fault("unsupported: a device function that was not inlined");
    }
  }
  return module;
}

}  // namespace ptx
