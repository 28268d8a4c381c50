/* conda-forge builds PostgreSQL against a C library that still has this header. */
#include <locale.h>
