// Paddle's headers include this path.
#include "gloo/declarations.h"
