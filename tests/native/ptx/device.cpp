#include "device.h"

#include <cstring>

namespace ptx {
namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr uint32_t kMostBlocksInYOrZ = 65535;

// Returns the shared memory that a block can ask for, from the table of compute capabilities in CUDA's guide.
size_t most_shared_bytes(int architecture) {
  if (architecture == 80 || architecture == 87) return 163 << 10;
  if (architecture >= 90 && architecture < 120) return 227 << 10;
  return 99 << 10;
}

std::string_view ptx_in(std::string_view binary) {
  const size_t start = binary.find("\n.version ");
  if (start == binary.npos) throw Fault("no PTX was found: compile with code=compute_NN and --no-compress");
  return binary.substr(start, binary.find('\0', start) - start);
}

bool is_within_limits(const Launch& launch, const Function& function) {
  const Kernel& kernel = function.executable->kernel();
  const size_t shared_bytes = function.allowed_dynamic_shared_bytes.value_or(kDefaultSharedBytes - kernel.shared_bytes);
  if (launch.dynamic_shared_bytes > shared_bytes) return false;
  if (launch.threads() == 0 || launch.threads() > kernel.max_threads) return false;
  if (std::ranges::count(launch.grid, 0) > 0) return false;
  return launch.grid[0] <= INT32_MAX && launch.grid[1] <= kMostBlocksInYOrZ && launch.grid[2] <= kMostBlocksInYOrZ;
}

std::vector<uint8_t> copy_parameters(const Kernel& kernel, void** arguments) {
  std::vector<uint8_t> bytes(kernel.parameter_bytes);
  for (size_t index = 0; index < kernel.parameters.size(); ++index) {
    const Parameter& parameter = kernel.parameters[index];
    std::memcpy(&bytes[parameter.offset], arguments[index], parameter.bytes);
  }
  return bytes;
}

}  // namespace

Executable& Function::load() {
  if (!binary->module) binary->module = parse(ptx_in(binary->bytes));
  if (!executable) executable = std::make_unique<Executable>(*binary->module, binary->module->kernels.at(name));
  return *executable;
}

cudaError_t Device::status() {
  const std::lock_guard lock(mutex);
  return fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t Device::attempt(const Work& work) {
  try {
    if (status() == cudaSuccess) work();
  } catch (const std::exception& error) {
    const std::lock_guard lock(mutex);
    fault = error.what();
  }
  return status();
}

cudaError_t Device::enqueue(cudaStream_t stream, const Work& work) {
  std::unique_lock lock(mutex);
  if (captures.contains(stream)) {
    captures[stream].push_back(work);
    return status();
  }
  lock.unlock();
  return attempt(work);
}

cudaError_t Device::allow_dynamic_shared_memory(const void* stub, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (attempt([&] { functions.at(stub).load(); }) != cudaSuccess) return status();
  Function& function = functions[stub];
  const size_t limit = most_shared_bytes(function.executable->module().architecture);
  if (function.executable->kernel().shared_bytes + bytes > limit) return cudaErrorInvalidValue;
  function.allowed_dynamic_shared_bytes = bytes;
  return cudaSuccess;
}

cudaError_t Device::launch(const void* stub, const cudaLaunchConfig_t& config, void** arguments) {
  const std::lock_guard lock(mutex);
  if (attempt([&] { functions.at(stub).load(); }) != cudaSuccess) return status();
  Executable& executable = *functions[stub].executable;
  const Launch launch{.grid = {config.gridDim.x, config.gridDim.y, config.gridDim.z},
                      .block = {config.blockDim.x, config.blockDim.y, config.blockDim.z},
                      .dynamic_shared_bytes = config.dynamicSmemBytes,
                      .parameters = copy_parameters(executable.kernel(), arguments)};
  if (!is_within_limits(launch, functions[stub])) return cudaErrorInvalidConfiguration;
  return enqueue(config.stream, [this, &executable, launch] {
    const std::lock_guard lock(mutex);
    executable.run(launch);
  });
}

}  // namespace ptx
