#include <algorithm>

#include "base/fail.h"
#include "commands.h"
#include "console.h"
#include "line_editor.h"
#include "options.h"
#include "text_input.h"

namespace basalt::app {
namespace {

constexpr auto kDefaultModel = "HuggingFaceTB/SmolLM2-135M-Instruct";
constexpr auto kChatHelp = "Ctrl-C stops a reply, Ctrl-D leaves, /clear starts afresh, \\ continues a line.";

struct Arguments {
  ModelOptions model;
  TextOptions prompt;
  std::optional<std::string> system_prompt;
  std::string template_variables;
  bool raw = false;
  int max_tokens = -1;
  bool ignore_stop = false;
  std::vector<std::string> stop_strings;
  int context = 0;
  std::string draft_path;
  int max_drafts = Drafting::kMaxDrafts;
  DeviceOptions device;
  SamplingOptions sampling;
};

std::string describe_speed(const Reply& reply) {
  std::string line = str("Read {} tokens in {:.2f} s ({:.1f} tokens/s)", reply.num_prompt_tokens, reply.prompt_seconds,
                         reply.num_prompt_tokens / reply.prompt_seconds);
  if (reply.num_cached_tokens > 0) line += str(" after {} cached", reply.num_cached_tokens);
  line += str(", wrote {}", reply.tokens.size());
  const double num_decoded = reply.num_decode_steps + reply.num_accepted_drafts;
  if (num_decoded > 0) line += str(" ({:.1f} tokens/s)", num_decoded / reply.decode_seconds);
  if (reply.num_drafts > 0) {
    line +=
        str(", accepted {} of {} drafts ({:.0f}%), {:.2f} tokens a step", reply.num_accepted_drafts, reply.num_drafts,
            100.0 * reply.num_accepted_drafts / reply.num_drafts, num_decoded / reply.num_decode_steps);
  }
  return line;
}

// A reply as a chat template takes it back, with any reasoning apart from the answer.
ChatMessage as_message(std::string_view text) {
  constexpr std::string_view kOpen = "<think>";
  constexpr std::string_view kClose = "</think>";
  const size_t end = text.find(kClose);
  if (end == std::string_view::npos) return {"assistant", std::string(text)};
  const size_t start = text.starts_with(kOpen) ? kOpen.size() : 0;
  const size_t answer = std::min(text.find_first_not_of('\n', end + kClose.size()), text.size());
  return {"assistant", std::string(text.substr(answer)), std::string(text.substr(start, end - start))};
}

class Session {
 public:
  Session(const Arguments& arguments, const Model& model)
      : arguments_(arguments),
        model_(model),
        engine_(arguments.device.load(model, arguments.context, arguments.max_drafts > 0)) {}

  std::string description() const {
    return str("A {} model{} of {}, on {}, with a context of {} tokens", model_.info().architecture,
               engine_.has_draft_layer() ? " with MTP" : "", format_bytes(model_.info().size_bytes),
               engine_.device_description(), format_count(engine_.context()));
  }

  // Streams the reply to standard output.
  Reply reply_to(std::span<const int32_t> prompt) {
    const InterruptFlag interrupt;
    const Reply reply = engine_.generate(
        prompt, {.max_tokens = arguments_.max_tokens < 0 ? std::nullopt : std::optional(arguments_.max_tokens),
                 .sampling = arguments_.sampling.over(model_.default_sampling()),
                 .ignore_stop = arguments_.ignore_stop,
                 .cancel = &interrupt.raised(),
                 .on_token = [](int32_t /*token*/, std::string_view text) { print(text); },
                 .stop_strings = arguments_.stop_strings,
                 .drafting = {arguments_.max_drafts}});
    if (!reply.text.ends_with('\n')) print("\n");
    if (reply.finish_reason == FinishReason::kContextFull) note("The context is full; -c sets a larger one.");
    if (reply.prompt_seconds > 0) note(describe_speed(reply));
    return reply;
  }

 private:
  const Arguments& arguments_;
  const Model& model_;
  Engine engine_;
};

std::vector<ChatMessage> opening_messages(const Arguments& arguments) {
  if (!arguments.system_prompt) return {};
  return {{"system", *arguments.system_prompt}};
}

std::vector<int32_t> tokenize_chat(const Arguments& arguments, const Model& model, std::vector<ChatMessage> messages,
                                   const std::string& user_text) {
  messages.push_back({"user", user_text});
  return model.tokenize_chat(messages, {.variables_json = arguments.template_variables});
}

void answer_once(const Arguments& arguments, const Model& model) {
  std::string text = arguments.prompt.read();
  if (!arguments.prompt.text && text.ends_with('\n')) text.pop_back();
  if (text.empty()) fail("the prompt is empty; give one with -p or -f, or chat from a terminal");
  const bool is_chat = !arguments.raw && (model.info().has_chat_template || arguments.system_prompt);
  const auto prompt = is_chat ? tokenize_chat(arguments, model, opening_messages(arguments), text)
                              : model.tokenize(text, arguments.raw);
  Session session(arguments, model);
  const Reply reply = session.reply_to(prompt);
  note(session.description());
  if (reply.finish_reason == FinishReason::kCancelled) throw Interrupted();
}

void chat(const Arguments& arguments, const Model& model) {
  if (arguments.raw) fail("-no-cnv continues a text: give one with -p or -f");
  if (!model.info().has_chat_template) fail("this model has no chat template; give a text to continue with -p or -f");
  std::vector<ChatMessage> messages = opening_messages(arguments);
  tokenize_chat(arguments, model, messages, "Hello");  // What is wrong with the options shows before the model loads.
  Session session(arguments, model);
  note(session.description());
  note(kChatHelp);

  LineEditor editor;
  while (true) {
    note("");
    const std::optional<std::string> text = editor.read();
    if (!text || text == "/exit") return;
    if (text == "/clear") {
      messages = opening_messages(arguments);
    } else if (text->empty() || text == "/help") {
      note(kChatHelp);
    } else {
      try {
        const Reply reply = session.reply_to(tokenize_chat(arguments, model, messages, *text));
        if (reply.text.empty()) continue;
        messages.push_back({"user", *text});
        messages.push_back(as_message(reply.text));
      } catch (const Error& error) {
        report_error(error.what());
        note("That message was left out. /clear starts afresh.");
      }
    }
  }
}

void run(const Arguments& arguments) {
  ModelOptions source = arguments.model;
  if (!source.path && !source.repository) {
    note(str("No model was named with -m or -hf, so this is {}.", kDefaultModel));
    source.repository = kDefaultModel;
  }
  (arguments.prompt.is_given() ? answer_once : chat)(arguments, Model::open(source.resolve(), arguments.draft_path));
}

}  // namespace

void add_run(Command parent) {
  const Command command = parent.add_command("run", "Answer a prompt, or chat",
                                             "  basalt run\n"
                                             "  basalt run -m model.gguf -p 'Why is basalt dark?' --temp 0\n"
                                             "  git diff | basalt run -m model.gguf -sys 'Review this change.'");
  Arguments& arguments = command.runs(run);
  arguments.model.declare(command);
  arguments.prompt.declare(command, "Answer this and exit, instead of chatting");
  const Option system = command.option("--system-prompt", "TEXT", arguments.system_prompt, "The system message");
  const Option variables = command.option("--chat-template-kwargs", "JSON", arguments.template_variables,
                                          R"(Template variables, such as '{"enable_thinking": false}')");
  command.flag("--no-conversation", arguments.raw, "Continue the prompt as it is, special tokens included")
      .excludes(system)
      .excludes(variables);
  command.option("-n,--n-predict", "N", arguments.max_tokens, "The most tokens in a reply; -1 for no limit")
      .between(-1, kMaxTokens);
  command.flag("--ignore-eos", arguments.ignore_stop, "Go on past the end of the reply");
  command.repeated("--stop", "TEXT", arguments.stop_strings, "End the reply before this text; may be repeated");
  command
      .option("-c,--ctx-size", "N", arguments.context,
              "Tokens of context; by default the model's, up to 32,768 and what fits")
      .between(0, kMaxTokens);
  command.section("SPECULATION (it changes the speed, and never the reply)");
  command.option("--draft,--model-draft", "FILE", arguments.draft_path,
                 "The side file of an MTP layer; by default one beside the model");
  command.option("--draft-max", "N", arguments.max_drafts, "The most drafts in a step; 0 turns speculation off")
      .between(0, Drafting::kMaxDrafts);
  arguments.device.declare_for_engine(command);
  arguments.sampling.declare(command);
}

}  // namespace basalt::app
