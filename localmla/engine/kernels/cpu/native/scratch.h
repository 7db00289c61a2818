// Temporary memory that each thread keeps from call to call.
#pragma once

#include "types.h"

namespace localmla {

// What is taken is aligned for any vector, holds any bytes, and lasts as long as the Scratch.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  template <class T>
  SHARED_INLINE T* take(size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  template <class T>
  SHARED_INLINE T* zeros(size_t count) {
    return static_cast<T*>(__builtin_memset(take<T>(count), 0, count * sizeof(T)));
  }

 private:
  void* take_bytes(size_t count);
  size_t blocks_in_use_before_;
};

}  // namespace localmla
