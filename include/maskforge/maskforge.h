#pragma once

#include "maskforge/error.h"
#include "maskforge/library.h"
#include "maskforge/linear.h"
#include "maskforge/mask.h"
