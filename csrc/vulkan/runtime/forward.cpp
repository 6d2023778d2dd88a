// The device's share is submitted, the CPU's runs meanwhile, and the two are added in fp32.
#include <algorithm>
#include <future>
#include <stdexcept>

#include "vulkan/runtime/layer.h"

namespace moe::vulkan {

// This is the only place that looks at an expert id. The device never hears of a route that is not its own.
Layer::Shares Layer::divide(const Batch& batch) {
  const int64_t experts = device_slots_.size();
  Shares shares{.host_ids = std::vector<int32_t>(batch.tokens * batch.top_k, -1)};
  for (int64_t token = 0; token < batch.tokens; ++token) {
    for (int column = 0; column < batch.top_k; ++column) {
      const uint8_t* at = batch.ids.at(token, column);
      const int64_t id = batch.ids.type == Dtype::kI64 ? load<int64_t>(at) : load<int32_t>(at);
      const bool is_active = id >= 0 && id < experts;
      if (!is_active) {
        ++inactive_routes_;
        continue;
      }
      ++counts_[id];
      if (const int slot = device_slots_[id]; slot >= 0) {
        shares.on_device.push_back({token, place_of(slot).address(), load<float>(batch.weights.at(token, column))});
      } else {
        shares.host_ids[token * batch.top_k + column] = host_slots_[id];
        shares.host_has_work = true;
      }
    }
  }
  resident_routes_ += shares.on_device.size();
  return shares;
}

RouteTotals Layer::route_totals() const {
  return {.resident = resident_routes_, .inactive = inactive_routes_, .streamed = 0};
}

void Layer::read_counts_by_expert(int64_t* counts) const { std::ranges::copy(counts_, counts); }

void Layer::run_on_host(const Batch& batch, const Shares& shares) const {
  if (!shares.host_has_work) {
    std::memset(batch.out, 0, batch.tokens * sizes_.width * sizeof(float));
    return;
  }
  Batch host_batch = batch;
  host_batch.ids = {reinterpret_cast<const uint8_t*>(shares.host_ids.data()), Dtype::kI32, batch.top_k, 1};
  if (const char* error = on_host_->forward(on_host_->handle, &host_batch)) throw std::runtime_error(error);
}

void Layer::run_pass(std::span<const Route> routes, const Matrix& x, float* out,
                     const std::function<void()>& meanwhile) {
  Commands& commands = variants_[write_job(routes, x, sizes_, workspace_.request.mapped())];
  commands.submit();
  try {
    meanwhile();
  } catch (...) {
    commands.wait();  // or the next call would write a job that is being read
    throw;
  }
  commands.wait();
  add_results(routes, sizes_, reinterpret_cast<const float*>(workspace_.results.mapped()), out);
}

void Layer::forward(const Batch& batch) {
  workspace_.device.check_usable();
  const std::lock_guard lock(workspace_.mutex);
  workspace_.device.check_usable();  // the call that it waited for may have lost the device
  const Shares shares = divide(batch);
  const auto passes = cut_into_passes(shares.on_device, sizes_);
  float* out = reinterpret_cast<float*>(batch.out);
  const auto run_passes = [&](float* sums) {
    for (const auto& routes : passes) run_pass(routes, batch.x, sums, [] {});
  };
  if (passes.empty() || !shares.host_has_work) {
    run_on_host(batch, shares);
    run_passes(out);
  } else if (passes.size() == 1) {
    run_pass(passes[0], batch.x, out, [&] { run_on_host(batch, shares); });
  } else {
    // A thread feeds the device, so that the CPU gets its share as one batch.
    std::vector<float> sums(batch.tokens * sizes_.width);
    std::future<void> fed = std::async(std::launch::async, run_passes, sums.data());
    run_on_host(batch, shares);
    fed.get();
    std::transform(sums.begin(), sums.end(), out, out, std::plus());
  }
}

}  // namespace moe::vulkan
