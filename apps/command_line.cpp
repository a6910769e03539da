#include "command_line.h"

#include <CLI/CLI.hpp>
#include <map>
#include <optional>
#include <set>

#include "base/fail.h"
#include "console.h"

namespace basalt::app {
namespace {

// CLI11 refuses a single-dash name such as -hf beside -h, so llama.cpp's are translated before it sees them.
const std::map<std::string, std::string> kLongSpellings = {
    {"-hf", "--hf-repo"}, {"-sys", "--system-prompt"}, {"-no-cnv", "--no-conversation"}};

void translate_spellings(std::vector<std::string>& arguments) {
  const std::set<std::string> before_text = {"-p", "--prompt", "--system-prompt", "--stop"};
  for (size_t i = 0; i < arguments.size(); i += before_text.contains(arguments[i]) ? 2 : 1) {
    if (kLongSpellings.contains(arguments[i])) arguments[i] = kLongSpellings.at(arguments[i]);
  }
}

class Formatter : public CLI::Formatter {
 public:
  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    std::string name = CLI::Formatter::make_option_name(option, is_positional);
    for (const auto& [spelling, long_name] : kLongSpellings) {
      if (name == long_name) return str("{},{}", spelling, long_name);
    }
    return name;
  }

  std::string make_usage(const CLI::App* app, std::string name) const override {
    std::string usage = CLI::Formatter::make_usage(app, std::move(name));
    return str("Usage: {}\n", CLI::detail::trim(usage));
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    std::string text = option->get_expected_max() == 0 ? "" : " " + option->get_type_name();
    if (!option->get_default_str().empty()) text += str(" [{}]", option->get_default_str());
    return text;
  }
};

// The command that was being parsed, and its name as typed.
std::pair<const CLI::App*, std::string> innermost_command(const CLI::App& root) {
  const CLI::App* app = &root;
  std::string name = root.get_name();
  while (!app->get_subcommands().empty()) {
    app = app->get_subcommands().front();
    name += " " + app->get_name();
  }
  return {app, name};
}

}  // namespace

Option Option::required() const { return Option(option_->required()); }
Option Option::excludes(Option other) const { return Option(option_->excludes(other.option_)); }

Option Option::between(int lowest, int highest) const {
  return Option(option_->check(CLI::Range(lowest, highest).description("")));
}

Option Option::one_of(const std::vector<std::string>& choices) const {
  option_->description(str("{}: {}", option_->get_description(), CLI::detail::join(choices, ", ")));
  return Option(option_->transform(CLI::IsMember(choices, CLI::ignore_case).description("")));
}

Command Command::add_command(const std::string& name, const std::string& summary, const std::string& examples) const {
  CLI::App* command = app_->add_subcommand(name, summary)->group("COMMANDS")->require_subcommand(0, 1);
  return Command(*command->footer(examples.empty() ? "" : "EXAMPLES:\n" + examples));
}

template <class T>
Option Command::option(const std::string& names, const std::string& placeholder, T& value,
                       const std::string& help) const {
  CLI::Option* added = app_->add_option(names, value, help)->type_name(placeholder);
  if constexpr (std::is_same_v<T, std::vector<int>>) {
    added->delimiter(',')->allow_extra_args(false)->default_str(CLI::detail::join(value));
  } else if constexpr (std::is_same_v<T, int> || std::is_same_v<T, std::string>) {
    if (value != T{}) added->capture_default_str();
  }
  return Option(added);
}

using Text = const std::string&;
template Option Command::option(Text, Text, int&, Text) const;
template Option Command::option(Text, Text, std::string&, Text) const;
template Option Command::option(Text, Text, std::optional<int>&, Text) const;
template Option Command::option(Text, Text, std::optional<int64_t>&, Text) const;
template Option Command::option(Text, Text, std::optional<float>&, Text) const;
template Option Command::option(Text, Text, std::optional<std::string>&, Text) const;
template Option Command::option(Text, Text, std::vector<int>&, Text) const;
template Option Command::option(Text, Text, std::vector<std::string>&, Text) const;

Option Command::repeated(const std::string& names, const std::string& placeholder, std::vector<std::string>& values,
                         const std::string& help) const {
  const auto add = [&values](const std::string& value) { values.push_back(value); };
  return Option(app_->add_option_function<std::string>(names, add, help)->type_name(placeholder)->trigger_on_parse());
}

Option Command::flag(const std::string& names, bool& value, const std::string& help) const {
  return Option(app_->add_flag(names, value, help));
}

void Command::section(const std::string& heading) const { app_->option_defaults()->group(heading); }
void Command::on_run(std::function<void()> body) const { app_->callback(std::move(body)); }

void run_command_line(std::vector<std::string> arguments, const std::string& version, void (*declare)(Command)) {
  CLI::App root("Runs quantized language models from GGUF files, on a GPU or the CPU.", "basalt");
  const auto formatter = std::make_shared<Formatter>();
  formatter->column_width(40);
  formatter->right_column_width(76);
  formatter->long_option_alignment_ratio(0.25F);
  formatter->enable_description_formatting(false);
  formatter->enable_footer_formatting(false);
  root.formatter(formatter)->require_subcommand(0, 1)->footer("Each command has its own --help.");
  root.set_help_flag("-h,--help", "Show this help");
  root.set_version_flag("--version", "basalt " + version, "Show the version");
  declare(Command(root));

  translate_spellings(arguments);
  std::ranges::reverse(arguments);
  try {
    root.parse(arguments);
  } catch (const CLI::Success& request) {
    root.exit(request);
    return;
  } catch (const CLI::ParseError& error) {
    fail("{} (see `{} --help`)", error.what(), innermost_command(root).second);
  }
  const bool needs_command = !innermost_command(root).first->get_subcommands({}).empty();
  if (needs_command) print(root.help());
}

}  // namespace basalt::app
