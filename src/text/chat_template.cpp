#include "text/chat_template.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "text/jinja/json.h"
#include "text/jinja/value.h"

namespace basalt {
namespace {

using jinja::Value;

constexpr std::string_view kTemplateKey = "tokenizer.chat_template";

std::string_view read_source(const gguf::Metadata& metadata) {
  if (!ChatTemplate::is_in(metadata)) fail("the model has no chat template ({} is missing)", kTemplateKey);
  return metadata.string(kTemplateKey);
}

// Some templates spell a token with the role, as in '<|' + role + '|>'. Only the standard roles may.
Origin origin_of_role(std::string_view role) {
  constexpr auto kRoles = std::to_array<std::string_view>({"system", "developer", "user", "assistant", "tool"});
  return std::ranges::find(kRoles, role) != kRoles.end() ? Origin::kMarkup : Origin::kMessage;
}

Value to_value(std::span<const ChatMessage> messages) {
  jinja::List items;
  for (const ChatMessage& message : messages) {
    jinja::Dict fields;
    fields.set("role", Value::string(message.role, origin_of_role(message.role)));
    fields.set("content", Value::string(message.content, Origin::kMessage));
    if (!message.reasoning.empty()) fields.set("reasoning_content", Value::string(message.reasoning, Origin::kMessage));
    items.push_back(Value::dict(std::move(fields)));
  }
  return Value::list(std::move(items));
}

Value parse_tools(std::string_view json) {
  if (json.empty()) return Value::none();
  Value tools = jinja::parse_json(json, "the tools");
  if (!tools.is(jinja::Kind::kList)) fail("the tools must be a JSON array, not {}", tools.kind_name());
  return tools;
}

void add_variables(jinja::Dict& variables, std::string_view json) {
  if (json.empty()) return;
  const Value extra = jinja::parse_json(json, "the template variables");
  if (!extra.is(jinja::Kind::kDict)) fail("the template variables must be a JSON object, not {}", extra.kind_name());
  for (const auto& [name, value] : extra.as_dict().entries()) {
    if (variables.find(name) != nullptr) fail("the template variable '{}' is reserved", name.as_view());
    variables.set(name, value);
  }
}

}  // namespace

ChatTemplate::ChatTemplate(const gguf::Metadata& metadata, const Tokenizer& tokenizer)
    : ChatTemplate(read_source(metadata), tokenizer) {}

ChatTemplate::ChatTemplate(std::string_view source, const Tokenizer& tokenizer)
    : template_(source), tokenizer_(&tokenizer) {}

bool ChatTemplate::is_in(const gguf::Metadata& metadata) { return !metadata.string(kTemplateKey, "").empty(); }

MarkedText ChatTemplate::render(std::span<const ChatMessage> messages, const ChatOptions& options) const {
  jinja::Dict variables;
  variables.set("messages", to_value(messages));
  variables.set("tools", parse_tools(options.tools_json));
  variables.set("add_generation_prompt", Value::boolean(options.add_generation_prompt));
  if (const auto bos = tokenizer_->bos()) variables.set("bos_token", Value::string(tokenizer_->piece(*bos)));
  if (const auto eos = tokenizer_->eos()) variables.set("eos_token", Value::string(tokenizer_->piece(*eos)));
  add_variables(variables, options.variables_json);
  // transformers always defines this one.
  if (const Value name = Value::string("documents"); variables.find(name) == nullptr)
    variables.set(name, Value::none());
  return template_.render(variables);
}

std::vector<int32_t> ChatTemplate::encode(std::span<const ChatMessage> messages, const ChatOptions& options) const {
  return tokenizer_->encode(render(messages, options));
}

}  // namespace basalt
