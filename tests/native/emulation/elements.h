#pragma once

#include <cstring>

namespace model {

template <class Element, class Vector>
Element element(const Vector& vector, int index) {
  Element value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof value, sizeof value);
  return value;
}

template <class Vector, class Element, class Function>
Vector each(Function function) {
  Vector vector;
  for (size_t index = 0; index < sizeof vector / sizeof(Element); ++index) {
    const Element value = function(index);
    std::memcpy(reinterpret_cast<char*>(&vector) + index * sizeof value, &value, sizeof value);
  }
  return vector;
}

}  // namespace model
