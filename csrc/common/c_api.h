// How a library offers its functions to Python. Each is stated once, here in C++: the library describes its own
// signatures, structures and constants, and moe_plugin/jit/c_api.py builds their Python forms when it is loaded.
#pragma once

#include <exception>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <typeinfo>

#include "formats/layout.h"

namespace moe {

// Returns null, or an error message that lasts until the thread's next call.
template <class Function>
const char* error_of(Function function) noexcept {
  thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

namespace api {

// A line for each function, structure and table of constants:
//   function NAME ARGUMENT_TYPE...
//   struct NAME TYPE SIZE FIELD,FIELD... OFFSET:TYPE...
//   table NAME KEY=NUMBER...
inline std::string& description() {
  static std::string text;
  return text;
}

// A number is its kind and size, as in numpy's i4. The others are *TYPE, COUNTxTYPE, @CLASS, and v for anything else.
template <class Qualified>
std::string type_name() {
  using T = std::remove_cv_t<Qualified>;
  if constexpr (std::is_pointer_v<T>) {
    return "*" + type_name<std::remove_pointer_t<T>>();
  } else if constexpr (std::is_array_v<T>) {
    return std::to_string(std::extent_v<T>) + "x" + type_name<std::remove_extent_t<T>>();
  } else if constexpr (std::is_enum_v<T>) {
    return type_name<std::underlying_type_t<T>>();
  } else if constexpr (std::is_arithmetic_v<T>) {
    const char kind = std::is_same_v<T, bool>       ? 'b'
                      : std::is_same_v<T, char>     ? 'c'
                      : std::is_floating_point_v<T> ? 'f'
                      : std::is_signed_v<T>         ? 'i'
                                                    : 'u';
    return {kind, char('0' + sizeof(T))};
  } else if constexpr (requires { requires std::is_class_v<T> && sizeof(T) > 0; }) {
    return std::string("@") + typeid(T).name();
  } else {
    return "v";
  }
}

template <class... Argument>
bool add_function(const std::string& name, const char* (*)(Argument...)) {
  description() += (("function " + name) + ... + (" " + type_name<Argument>())) + "\n";
  return true;
}

template <class Struct, class... Field>
bool add_struct(const std::string& name, std::string names, const Struct& whole, const Field&... fields) {
  const auto offset = [&](const void* field) {
    return static_cast<const char*>(field) - reinterpret_cast<const char*>(&whole);
  };
  std::erase(names, ' ');
  description() += "struct " + name + " " + type_name<Struct>() + " " + std::to_string(sizeof whole) + " " + names;
  ((description() += " " + std::to_string(offset(&fields)) + ":" + type_name<Field>()), ...);
  description() += "\n";
  return true;
}

// An integer or an enumerator, under the name by which Python asks for it.
struct Constant {
  Constant(const char* key, auto value) : key(key), value(int64_t(value)) {}

  const char* key;
  int64_t value;
};

inline bool add_table(const std::string& name, std::initializer_list<Constant> constants) {
  description() += "table " + name;
  for (const Constant& constant : constants)
    description() += std::string(" ") + constant.key + "=" + std::to_string(constant.value);
  description() += "\n";
  return true;
}

}  // namespace api

// Only one source file of a library may include this header.
MOE_EXPORT const char* moe_describe_api() { return api::description().c_str(); }

}  // namespace moe

// Begins the definition of a function for Python, which returns null or an error message.
#define MOE_API(name, ...)                                                      \
  MOE_EXPORT const char* name(__VA_ARGS__);                                     \
  static const bool name##_is_described = moe::api::add_function(#name, &name); \
  const char* name(__VA_ARGS__)

// Lets Python fill in a structure, after those that it contains. It does not compile unless every field is named.
#define MOE_STRUCT(Type, ...)                                                                         \
  struct Type##Description : Type {                                                                   \
    bool add() const {                                                                                \
      {                                                                                               \
        [[maybe_unused]] const auto& [__VA_ARGS__] = static_cast<const Type&>(*this);                 \
      }                                                                                               \
      return moe::api::add_struct(#Type, #__VA_ARGS__, static_cast<const Type&>(*this), __VA_ARGS__); \
    }                                                                                                 \
  };                                                                                                  \
  static const bool Type##_is_described = Type##Description{}.add()

// Gives Python a dictionary of that name, from pairs such as {"float32", Dtype::kF32}.
#define MOE_TABLE(name, ...) static const bool name##_is_described = moe::api::add_table(#name, {__VA_ARGS__})

// The constants and the structures that every back end takes. Types of elements have torch's names.
#define MOE_COMMON_API()                                                                            \
  MOE_TABLE(dtypes, {"float32", Dtype::kF32}, {"bfloat16", Dtype::kBF16}, {"float16", Dtype::kF16}, \
            {"int32", Dtype::kI32}, {"int64", Dtype::kI64});                                        \
  MOE_TABLE(activations, {"silu", ActivationKind::kSilu}, {"gelu", ActivationKind::kGelu},          \
            {"gelu_tanh", ActivationKind::kGeluTanh}, {"swiglu_oai", ActivationKind::kSwigluOai},   \
            {"situ", ActivationKind::kSitu}, {"relu2", ActivationKind::kRelu2},                     \
            {"swiglu_step", ActivationKind::kSwigluStep});                                          \
  MOE_STRUCT(Activation, kind, parameters);                                                         \
  MOE_STRUCT(Computation, activation, precise, weight_on_input, poison);                            \
  MOE_STRUCT(Matrix, start, type, row_stride, column_stride);                                       \
  MOE_STRUCT(Batch, x, ids, weights, out, tokens, top_k, has_float_output, awake_microseconds)
