#pragma once

// The part of CLI11 that the commands use. Its header takes many seconds to compile, so only one file includes it.

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace basalt::app {

class Option {
 public:
  explicit Option(CLI::Option* option) : option_(option) {}

  Option required() const;
  Option excludes(Option other) const;
  Option between(int lowest, int highest) const;
  Option one_of(const std::vector<std::string>& choices) const;  // In either case.

 private:
  CLI::Option* option_;
};

class Command {
 public:
  explicit Command(CLI::App& app) : app_(&app) {}

  Command add_command(const std::string& name, const std::string& summary, const std::string& examples = "") const;

  // `names` is a list such as "-m,--model,model", where a name without dashes is a positional argument. The help shows
  // what `value` holds now as the default. A list of numbers is given with commas.
  template <class T>
  Option option(const std::string& names, const std::string& placeholder, T& value, const std::string& help) const;
  // Each use adds one value, exactly as it is written.
  Option repeated(const std::string& names, const std::string& placeholder, std::vector<std::string>& values,
                  const std::string& help) const;
  Option flag(const std::string& names, bool& value, const std::string& help) const;
  // Later options are listed under this heading.
  void section(const std::string& heading) const;

  // Makes this command call `run`. Returns the arguments that it will get, for the options to fill in.
  template <class Arguments>
  Arguments& runs(void (*run)(const Arguments&)) const {
    auto arguments = std::make_shared<Arguments>();
    on_run([=] { run(*arguments); });
    return *arguments;
  }

 private:
  void on_run(std::function<void()> body) const;

  CLI::App* app_;
};

// Runs the command that `arguments` name among those that `declare` adds, or prints help. Throws Error for bad usage.
void run_command_line(std::vector<std::string> arguments, const std::string& version, void (*declare)(Command));

}  // namespace basalt::app
