#pragma once

#include <algorithm>
#include <cctype>
#include <string_view>

#include "../fault.h"

namespace ptx {

// PTX as a stream of words, quoted strings and punctuation. A word includes its dots, as in `ld.global.L2::128B.u32`.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  // The next token, which is empty at the end.
  std::string_view peek() const { return next_; }
  bool is_at_number() const { return !next_.empty() && (next_ == "-" || std::isdigit(next_[0])); }

  std::string take() {
    if (next_.empty()) throw Fault("the PTX ends too soon");
    std::string taken(next_);
    advance();
    return taken;
  }

  // Takes the next token if it is this one, and returns whether it was.
  bool accept(std::string_view token) {
    if (next_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) throw Fault("unsupported syntax: " + take() + " where " + std::string(token) + " should be");
  }

  // Takes an integer, or the bits of a float, which PTX writes as 0f3F800000.
  uint64_t take_number() {
    if (accept("-")) return -take_number();
    const std::string word = take();
    if (word.starts_with("0f")) return std::stoull(word.substr(2), nullptr, 16);
    return std::stoull(word, nullptr, 0);
  }

  void skip_past(std::string_view token) {
    while (!accept(token)) take();
  }

  // Takes the next token as a number, and drops what follows it on its line.
  int take_number_and_end_line() {
    drop_line();
    return take_number();
  }

 private:
  void drop_line() { rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size())); }

  void drop_blanks_and_comments() {
    while (!rest_.empty()) {
      if (rest_.starts_with("//")) {
        drop_line();
      } else if (std::isspace(rest_[0])) {
        rest_.remove_prefix(1);
      } else {
        return;
      }
    }
  }

  size_t length_of_token() const {
    if (rest_.starts_with('"')) return rest_.find('"', 1) + 1;
    size_t length = 0;
    while (length < rest_.size()) {
      const char letter = rest_[length];
      if (std::isalnum(letter) || letter == '_' || letter == '$' || letter == '%' || letter == '.') {
        length += 1;
      } else if (rest_.substr(length).starts_with("::")) {
        length += 2;
      } else {
        break;
      }
    }
    return std::max<size_t>(length, 1);
  }

  void advance() {
    drop_blanks_and_comments();
    next_ = rest_.substr(0, length_of_token());
    rest_.remove_prefix(next_.size());
  }

  std::string_view rest_;
  std::string_view next_;
};

}  // namespace ptx
