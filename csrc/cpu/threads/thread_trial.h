// Chooses how many of the threads decode.
#pragma once

#include <cstdint>
#include <iterator>
#include <random>

namespace moe {

// Finds the fraction of the threads that decodes fastest, by timing the calls that come anyway. Once memory is
// saturated, further threads only get in each other's way. The fraction changes no result.
//
// Time passes in steps, each of which has every layer once, or as often as makes it long enough to time. Two
// neighbouring fractions hold a contest of pairs. In a pair, each has one step to settle and one that is timed, in a
// random order, so neither a drift nor a rhythm favours one. Only wins are counted, so an outlier costs one pair. Fewer
// threads must win clearly to be chosen, and keep winning to stay, so noise leads back to all of them.
class ThreadTrial {
 public:
  static constexpr int kEighths[] = {8, 6, 4, 3, 2};  // by level
  static constexpr int kPairs = 15;
  static constexpr int kWinsToBeChosen = 12;  // which chance gives once in 57 contests
  static constexpr int kWinsToStay = 8;
  // Between contests, or half of that while some threads are left out. It is out of step with the trials of reading
  // ahead, which make steps uneven while they last.
  static constexpr int kStepsOfRest = 900;
  static constexpr int64_t kLeastNanosecondsOfStep = 2'000'000;
  static constexpr int kMostCallsOfStep = 4096;  // in case its first layer is never called again

  // Returns the eighths of the threads that have proved best so far.
  int chosen() const { return kEighths[level_]; }

  // Returns the eighths of the threads that a layer's call should use. The address only tells layers apart.
  int begin_call(const void* layer) {
    const bool is_whole = layer == step_.first_layer && step_.nanoseconds >= kLeastNanosecondsOfStep;
    if (is_whole || step_.calls == kMostCallsOfStep) end_step();
    if (step_.calls++ == 0) step_.first_layer = layer;
    return rest_ > 0 ? chosen() : kEighths[contest_.level + is_turn_of_fewer()];
  }

  // Records the cost of that call.
  void note(int64_t bytes, int64_t nanoseconds) {
    step_.bytes += bytes;
    step_.nanoseconds += nanoseconds;
  }

 private:
  static constexpr int kLastLevel = std::size(kEighths) - 1;

  struct Step {
    const void* first_layer = nullptr;
    int calls = 0;
    int64_t bytes = 0;
    int64_t nanoseconds = 0;
  };

  struct Contest {
    int level = 0;  // of the side with more threads; the other has the next
    int wins = 0;   // of the side with fewer
    int losses = 0;
    int step = 0;  // of the pair's four
    bool do_fewer_begin = false;
    double costs[2] = {};  // of a byte, with more threads and with fewer
  };

  bool is_turn_of_fewer() const { return (contest_.step < 2) == contest_.do_fewer_begin; }

  void end_step() {
    const double cost = step_.bytes ? double(step_.nanoseconds) / step_.bytes : 0;
    step_ = {};
    if (rest_ > 0) {
      if (--rest_ == 0) begin_contest(level_ > 0 ? level_ - 1 : 0);
      return;
    }
    contest_.costs[is_turn_of_fewer()] = cost;  // the timed step overwrites the one before it
    if (++contest_.step == 4) end_pair();
  }

  void begin_contest(int level) {
    contest_ = {.level = level};
    begin_pair();
  }

  void begin_pair() {
    contest_.step = 0;
    contest_.do_fewer_begin = random_() > random_.max() / 2;
  }

  void end_pair() {
    const auto [with_more, with_fewer] = contest_.costs;
    ++(with_fewer > 0 && with_fewer < with_more ? contest_.wins : contest_.losses);
    const bool were_fewer_chosen = level_ > contest_.level;
    const int needed = were_fewer_chosen ? kWinsToStay : kWinsToBeChosen;
    if (contest_.wins == needed) {
      level_ = contest_.level + 1;
      if (level_ < kLastLevel) return begin_contest(level_);
    } else if (contest_.losses > kPairs - needed) {
      level_ = contest_.level;
      if (were_fewer_chosen && level_ > 0) return begin_contest(level_ - 1);
    } else {
      return begin_pair();
    }
    rest_ = level_ > 0 ? kStepsOfRest / 2 : kStepsOfRest;
  }

  int level_ = 0;
  int rest_ = 64;  // steps until the next contest
  Step step_;
  Contest contest_;
  std::minstd_rand random_;
};

}  // namespace moe
