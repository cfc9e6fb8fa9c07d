#include <lockstep/training/sweep/agent_file.h>
#include <lockstep/training/sweep/structured.h>

namespace lockstep::detail {

training::Config read_agent_file(const std::filesystem::path& path) {
  const TextFile file("wandb_agent_trial", path, 1);
  const YamlNode root = parse_yaml(file);
  const YamlNode* version = root.find("wandb_version");
  if (version == nullptr || version->text != "1")
    file.refuse("it lacks 'wandb_version: 1', so it is not the file that `wandb agent` writes for a trial");
  training::Config packed;
  for (const YamlNode& node : root.items) {
    if (&node == version) continue;
    const std::string what = "the parameter " + excerpt(node.key);
    const YamlNode* value = node.find("value");
    if (value == nullptr) file.refuse_line(node.line, what, " lacks the key 'value'");
    packed[node.key] = read_setting(file, *value, what);
  }
  try {
    unpack(packed);
  } catch (const Error& error) {
    file.refuse(error.what());
  }
  return packed;
}

}  // namespace lockstep::detail
