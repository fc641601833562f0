#pragma once

// Marks what libmaskforge exports; all else in it is hidden.
#define MASKFORGE_API __attribute__((visibility("default")))
