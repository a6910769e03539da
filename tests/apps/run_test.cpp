#include "apps/process.h"

namespace basalt {
namespace {

using testing::HasSubstr;

const Words kRun = {"run", "-m", kChatModel, "--device", "cpu", "-t", "1", "--ignore-eos"};
const Words kGreedy = kRun + Words{"--temp", "0", "-n", "12"};

class Running : public CommandTest {
 protected:
  // The reply to a chat that is written out in the golden model's template.
  std::string reply_after(const std::string& turns) const {
    return output_of(kGreedy + Words{"-no-cnv", "-p", turns + "<|im_start|>assistant\n"});
  }
  static std::string turn(const std::string& role, const std::string& text) {
    return "<|im_start|>" + role + "\n" + text + "<|im_end|>\n";
  }
};

TEST_F(Running, AppliesTheChatTemplateAndKeepsSpeedOffStandardOutput) {
  const Outcome outcome = basalt(kGreedy + Words{"-sys", "Be brief.", "-p", "Why?"});
  EXPECT_EQ(outcome.out, reply_after(turn("system", "Be brief.") + turn("user", "Why?")));
  EXPECT_NE(outcome.out, reply_after(turn("user", "Why?")));
  EXPECT_THAT(outcome.err, HasSubstr("wrote 12 ("));
}

TEST_F(Running, APromptIsTheSameTypedSavedOrPiped) {
  const std::string typed = output_of(kGreedy + Words{"-p", "Café\nnoir"});
  EXPECT_EQ(output_of(kGreedy + Words{"-f", save("a prompt.txt",
                                                 "\xEF\xBB\xBF"
                                                 "Café\r\nnoir\r\n")}),
            typed);
  EXPECT_EQ(output_of(kGreedy, "Café\nnoir\n"), typed);
}

TEST_F(Running, APromptMayLookLikeAFlag) {
  EXPECT_EQ(output_of(kGreedy + Words{"-p", "-hf"}), reply_after(turn("user", "-hf")));
}

TEST_F(Running, SamplingFlagsTakeEffect) {
  const Words warm = kRun + Words{"-p", "Hi", "-n", "12", "--temp", "3"};
  const std::string greedy = output_of(kGreedy + Words{"-p", "Hi"});
  const std::string seeded = output_of(warm + Words{"--seed", "1"});
  EXPECT_EQ(output_of(warm + Words{"--seed", "1"}), seeded);
  EXPECT_NE(output_of(warm + Words{"--seed", "2"}), seeded);
  for (const Words& narrow : {Words{"--top-k", "1"}, {"--top-p", "0.001"}, {"--min-p", "1"}}) {
    EXPECT_EQ(output_of(warm + narrow), greedy) << narrow[0];
  }
  for (const Words& favour :
       {Words{"--presence-penalty", "-50"}, {"--frequency-penalty", "-50"}, {"--repeat-penalty", "0.01"}}) {
    EXPECT_NE(output_of(kGreedy + Words{"-p", "Hi"} + favour), greedy) << favour[0];
  }
}

TEST_F(Running, DraftsAreReportedAndChangeNoText) {
  const Words noisy = {
      "run", "-m", kGolden + "qwen4exp.gguf", "-p", "Hi", "-n", "30", "--ignore-eos", "--temp", "12", "--top-k", "0",
      "-s",  "1"};
  const Outcome drafted = basalt(noisy + Words{"--draft", kGolden + "qwen4exp.draft.gguf"});
  EXPECT_THAT(drafted.err, testing::ContainsRegex("accepted [0-9]+ of [0-9]+ drafts .* tokens a step\n.* with MTP"));
  const Outcome plain = basalt(noisy + Words{"--draft-max", "0"});
  EXPECT_EQ(drafted.out, plain.out);
  EXPECT_THAT(plain.err, testing::Not(HasSubstr("drafts")));
  expect_refusal(noisy + Words{"--draft", kGolden + "qwen35.draft.gguf"}, "does not fit");
}

TEST_F(Running, StopsBeforeAnyStopString) {
  const std::string text = output_of(kGreedy + Words{"-p", "Hi"});
  const auto letter = std::find_if(text.begin() + 1, text.end(), [](unsigned char byte) { return std::isalnum(byte); });
  ASSERT_NE(letter, text.end());
  const std::string cut = output_of(kGreedy + Words{"--stop", {*letter}, "--stop", "[a,b]", "-p", "Hi"});
  EXPECT_EQ(cut, text.substr(0, text.find(*letter)) + "\n");
}

TEST_F(Running, SaysWhenTheContextFills) {
  EXPECT_THAT(basalt(kRun + Words{"-p", "Hi", "-c", "30"}).err, HasSubstr("The context is full"));
}

TEST_F(Running, BadInputGetsOneLine) {
  expect_refusal(kGreedy + Words{"-c", "20", "-p", std::string(100, 'z')}, "context holds 20");
  expect_refusal(kGreedy, "the prompt is empty");
  expect_refusal(kGreedy, "line 2", "tea\ncaf\xE9\n");
  expect_refusal(kGreedy, "UTF-16", "\xFF\xFEh");
  expect_refusal(kGreedy + Words{"-f", folder / "absent"}, "No such file");
  expect_refusal(kGreedy + Words{"-f", folder.path()}, "Is a directory");
  expect_refusal(kGreedy + Words{"-p", "a", "-f", "b"}, "excludes");
  expect_refusal(kGreedy + Words{"-p", "a", "--top-p", "7"}, "top");
  expect_refusal(kGreedy + Words{"-p", "a", "--chat-template-kwargs", "{"}, "JSON");
  expect_refusal({"run", "-hf", "nobody/nothing", "-p", "a"}, "nobody/nothing");
  expect_refusal({"run", "-m", kChatModel, "--device", "tpu"}, "tpu");
}

TEST_F(Running, CtrlCEndsASingleReply) {
  Terminal terminal(kRun + Words{"-p", "Hi", "-c", "100000"}, folder);
  terminal.read_until("trained on\n");
  terminal.read_until("e");
  terminal.type("\x03");
  terminal.read_until(", wrote ");
  EXPECT_EQ(terminal.wait(), 130);
}

TEST_F(Running, AChatEditsLinesAndRemembersUntilCleared) {
  Terminal terminal(kGreedy, folder);
  const auto say = [&](std::string_view keys) {
    terminal.await_prompt();
    terminal.type(keys);
    return terminal.read_until(", wrote ");
  };
  const std::string first = reply_after(turn("user", "Café noir"));
  terminal.await_prompt();
  terminal.type("never sent\x03");
  EXPECT_THAT(say("noirx\x7F\x01"
                  "Café \r"),
              HasSubstr(first));
  EXPECT_THAT(say("More\r"), HasSubstr(" cached"));
  terminal.await_prompt();
  terminal.type("/clear\r");
  EXPECT_THAT(say("\x10\x10\x10\r"), HasSubstr(first));
  terminal.await_prompt();
  terminal.type("/clear\r");
  EXPECT_THAT(say("one\rtwo\r"), HasSubstr(reply_after(turn("user", "one\ntwo"))));
  terminal.await_prompt();
  terminal.type("\x04");
  EXPECT_EQ(terminal.wait(), 0);
}

TEST_F(Running, AChatOutlivesCtrlC) {
  Terminal terminal(kRun + Words{"-c", "100000"}, folder);
  for (int round = 0; round < 2; ++round) {
    terminal.await_prompt();
    terminal.type("Hi\r");
    terminal.read_until("e");
    terminal.type("\x03");
    terminal.read_until(", wrote ");
  }
  terminal.await_prompt();
  terminal.type("/exit\r");
  EXPECT_EQ(terminal.wait(), 0);
}

TEST_F(Running, AChatOutlivesAMessageThatDoesNotFit) {
  Terminal terminal(kGreedy + Words{"-c", "60"}, folder);
  terminal.await_prompt();
  terminal.type(std::string(100, 'z') + "\r");
  terminal.read_until("context holds 60");
  terminal.await_prompt();
  terminal.type("Hi\r");
  EXPECT_THAT(terminal.read_until(", wrote "), HasSubstr(reply_after(turn("user", "Hi"))));
}

}  // namespace
}  // namespace basalt
