#pragma once

// The one list of formats, and the way from a run-time Type to its struct.

#include <tuple>

#include "formats/floats.h"
#include "formats/iq1_m.h"
#include "formats/iq1_s.h"
#include "formats/iq2_s.h"
#include "formats/iq2_xs.h"
#include "formats/iq2_xxs.h"
#include "formats/iq3_s.h"
#include "formats/iq3_xxs.h"
#include "formats/iq4_nl.h"
#include "formats/iq4_xs.h"
#include "formats/q2_0.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_0.h"
#include "formats/q4_1.h"
#include "formats/q4_k.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"

namespace basalt {

template <class... Format>
struct FormatList {
  static constexpr int kSize = sizeof...(Format);
  template <int kIndex>
  using At = std::tuple_element_t<kIndex, std::tuple<Format...>>;

  // Calls `body.template operator()<Format>()` for every format.
  template <class Body>
  static constexpr void for_each(Body&& body) {
    (body.template operator()<Format>(), ...);
  }

  // Calls it for the format of `type` alone.
  template <class Body>
  static constexpr void dispatch(Type type, Body&& body) {
    static_cast<void>(((type == Format::kType && (body.template operator()<Format>(), true)) || ...));
  }
};

namespace formats {
using All = FormatList<F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS,
                       IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S, IQ1_M>;
}  // namespace formats

}  // namespace basalt
