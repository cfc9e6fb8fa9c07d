#pragma once

#include <lockstep/dist/control/channel.h>

namespace lockstep::detail {

/// Collective: attaches a link to every other rank. All report to rank 0, which tells them each other's
/// addresses, and then each calls those below it. Nothing listens once this returns.
void meet(Channel& channel);

}  // namespace lockstep::detail
