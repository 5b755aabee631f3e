#pragma once

namespace gatefuse::ptx {

template <class T>
T moved(T value) {
  return value;
}

}  // namespace gatefuse::ptx
