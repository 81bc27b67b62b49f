#include "runtime/settings.h"

#include "support.h"

namespace longwave {
namespace {

TEST(Settings, AreOffUnlessAskedFor) {
  EXPECT_THAT(parse_settings("", ""), testing::FieldsAre(false, false));
  EXPECT_THAT(parse_settings("1", ""), testing::FieldsAre(true, false));
  EXPECT_THAT(parse_settings("0", "portable"), testing::FieldsAre(false, true));
}

TEST(Settings, RefuseUnknownValues) {
  EXPECT_EQ(refusal_of([] { parse_settings("yes", ""); }),
            "LONGWAVE_CHECK: expected 0, 1 or nothing, got yes");
  EXPECT_EQ(refusal_of([] { parse_settings("", "sm80"); }),
            "LONGWAVE_BACKEND: expected portable or nothing, got sm80");
}

}  // namespace
}  // namespace longwave
