// While a GPU attends, RAM would idle. The threads spend that time on fetching the experts that the
// layer will probably pick. A wrong forecast changes no result.
#pragma once

#include "feed_forward.h"

namespace localmla {

class Forecast {
 public:
  explicit Forecast(Pool& pool) : pool_(pool) {}

  // Shares these picks' rows out among the threads, likeliest first, unless it has done so already.
  // A GPU may be writing the picks meanwhile.
  void follow(const Mlps& experts, const int32_t* picks, int count);
  void clear();

  bool has(int64_t address) const;
  const std::vector<WarmBand>& bands() const { return bands_; }

 private:
  void share_out(const Mlps& experts, Stage stage, size_t bytes_each);

  Pool& pool_;
  std::vector<int32_t> picks_;
  std::vector<WarmBand> bands_;
};

}  // namespace localmla
