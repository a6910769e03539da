#include <gtest/gtest.h>

#include "basalt/error.h"
#include "base/portable.h"
#include "text/fixtures.h"
#include "text/jinja/template.h"

namespace basalt {
namespace {

using jinja::Kind;
using jinja::Value;

std::string render(std::string_view source, const jinja::Dict& variables = {}) {
  return std::string(jinja::Template(source).render(variables).view());
}

// The output with its markup in place and each byte of message text as #.
std::string origins(std::string_view source) {
  jinja::Dict variables;
  variables.set("m", Value::string(" ab,\"c ", Origin::kMessage));
  const MarkedText text = jinja::Template(source).render(variables);
  std::string masked(text.view());
  for (size_t i = 0; i < masked.size(); ++i) {
    if (text.origin(i) == Origin::kMessage) masked[i] = '#';
  }
  return masked;
}

TEST(Jinja, MatchesPython) {
  const Value fixture = read_json_fixture("jinja_cases.json");
  const Value variables = field(fixture, "variables");
  const Value cases = field(fixture, "cases");
  ASSERT_FALSE(cases.as_list().empty());
  for (const Value& item : cases.as_list()) {
    const std::string_view source = item.as_list()[0].as_view();
    const Value& expected = item.as_list()[1];
    SCOPED_TRACE(source);
    if (expected.is(Kind::kNone)) {
      expect_refusal("chat template, line 1: ", [&] { render(source, variables.as_dict()); });
    } else {
      EXPECT_EQ(render(source, variables.as_dict()), expected.as_view());
    }
  }
}

TEST(Jinja, KeepsTheOriginOfEveryByte) {
  EXPECT_EQ(origins("<{{ '[' + m ~ ']' }}>"), "<[#######]>");
  EXPECT_EQ(origins("{{ (m ~ 'x ') | trim }}"), "######x");
  EXPECT_EQ(origins("{{ ('x' ~ m ~ 'y').split(',') | join('+') }}"), "x###+###y");
  EXPECT_EQ(origins("{{ ('x' ~ m ~ 'y').rsplit(',', 1)[1] }}"), "###y");
  EXPECT_EQ(origins("{{ ('xy' ~ m)[1:4] }} {{ ('x' ~ m)[::-2] }} {{ m[1] }}"), "y## #### #");
  EXPECT_EQ(origins("{{ m | replace('b', 'x') }} {{ 'x.y'.replace('.', m[:2]) }}"), "##x#### x##y");
  EXPECT_EQ(origins("{{ ('x' ~ m) | upper }}"), "X#######");
  EXPECT_EQ(origins("{{ {m[1]: ['x' ~ m]} | tojson }}"), "{\"#\": [\"x########\"]}");
  EXPECT_EQ(origins("{{ [m] }} {{ m | e }}"), "['#######'] ###########");
  EXPECT_EQ(origins("{{ '<{}>'.format(m[1]) }} {{ '<%s>' % m[1] }} {{ (m[1] ~ '{}').format('x') }}"), "<#> <#> #x");
  EXPECT_EQ(origins("{% macro f(s) %}<{{ s }}>{% endmacro %}{% set t %}{{ f(m[1]) }}{% endset %}{{ t * 2 }}"),
            "<#><#>");
  EXPECT_EQ(origins("{% for c in 'x' ~ m[:2] %}{{ c }}.{% endfor %}"), "x.#.#.");
}

TEST(Jinja, NamesTheLineAndTheCause) {
  expect_refusal("line 3: 'tool' is undefined", [] { render("a\r\n{# b #}\n{{ tool.name }}"); });
  expect_refusal("line 2: no good", [] { render("\n{{ raise_exception('no\ngood'\n) }}"); });
  expect_refusal("line 2: expected 'endfor'", [] { render("{% for a in b %}\nc"); });
  expect_refusal("tag 'include'", [] { render("{% include 'other' %}"); });
  expect_refusal("does not fit 64 bits", [] { render("{{ 2 ** 64 }}"); });
}

TEST(Jinja, IgnoresAByteOrderMark) { EXPECT_EQ(render("\uFEFF  {% if true %}\r\na{% endif %}\r\n"), "a"); }

TEST(Jinja, StopsRunawayTemplates) {
  const auto expect_stopped = [](std::string_view part, const std::string& source) {
    expect_refusal(part, [&] { render(source); });
  };
  // Applies `ns.x = STEP` up to 1000 times.
  const auto iterate = [](const std::string& start, const std::string& step) {
    return "{% set ns = namespace(x=" + start + ") %}{% for i in range(1000) %}{% set ns.x = " + step +
           " %}{% endfor %}";
  };
  expect_stopped("steps", "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}");
  expect_stopped("steps", "{{ 'a' * 10 ** 18 }}");
  expect_stopped("steps", "{{ range(99999) * 99999 }}");
  expect_stopped("steps", "{% macro f(x, n) %}{{ f([x, x], n - 1) if n else x }}{% endmacro %}{{ f(1, 60) }}");
  expect_stopped("64 MiB", iterate("'a'", "ns.x ~ ns.x"));
  expect_stopped("values nest", iterate("1", "[ns.x]"));
  expect_stopped("macro calls and blocks nest", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}");
  for (const std::string_view opening : {"(", "[", "{1:", "not ", "-", "f(", "1 if 1 else "}) {
    expect_stopped("brackets and blocks nest", "{{ " + repeated(opening, 1000) + "1" + repeated("}", 1002));
  }
  expect_stopped("brackets and blocks nest", repeated("{% if 1 %}", 1000));
  expect_stopped("longer than 4 MiB", std::string(size_t{5} << 20, 'a'));
}

TEST(Jinja, TakesLongChains) {
  EXPECT_EQ(render("{{ ('a'" + repeated(" ~ 'a' | trim", 20'000) + ") | length }}"), "20001");
}

TEST(Jinja, SurvivesCyclesAndEscapedMacros) {
  EXPECT_EQ(render("{% set ns = namespace(a=1) %}{% set ns.b = [ns] %}{{ ns.b[0].a }}{{ ns.b == [ns] }}"), "1True");
  expect_refusal("outside the block", [] {
    render(
        "{% set ns = namespace() %}{% for a in [1] %}{% macro f() %}{{ a }}{% endmacro %}{% set ns.f = f %}{% endfor "
        "%}{{ ns.f() }}");
  });
}

TEST(Jinja, DamagedTemplatesRenderOrThrow) {
  const Value fixture = read_json_fixture("jinja_cases.json");
  const Value variables = field(fixture, "variables");
  const Value cases = field(fixture, "cases");
  int num_rendered = 0;
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    std::string source(cases.as_list()[seed % cases.as_list().size()].as_list()[0].as_view());
    const uint64_t random = mix_bits(seed);
    source.replace(random % source.size(), (random >> 20) % 4,
                   source.substr((random >> 32) % source.size(), (random >> 60) % 4));
    try {
      render(source, variables.as_dict());
      ++num_rendered;
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("chat template, line ")) << error.what();
    }
  }
  EXPECT_GT(num_rendered, 100);
}

}  // namespace
}  // namespace basalt
