#pragma once

#include <exception>
#include <string>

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

}  // namespace moe
