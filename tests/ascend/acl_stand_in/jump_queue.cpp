// A planted fault. Preloaded, it makes RunOpApi launch from the calling thread, ahead of the task queue.
#include <functional>
#include <string>

namespace at_npu::native {

struct OpCommand {
  static void RunOpApi(const std::string& name, std::function<int()> launch, bool sync);
};

void OpCommand::RunOpApi(const std::string&, std::function<int()> launch, bool) { launch(); }

} // namespace at_npu::native
