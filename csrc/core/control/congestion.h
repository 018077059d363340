#pragma once

namespace pdc {

// Collectives send in bursts, at the pace of their slowest connection, and under BBR now one and
// now another stalls for up to a quarter of a second. So a connected socket changes from that to
// Reno, which every kernel has and allows. Not on a long path, where a loss would cost Reno far
// more.
void avoid_bbr_on_a_short_path(int socket);

}  // namespace pdc
