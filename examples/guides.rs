//! The examples are the programs beside this file. This only compiles the code in a guide.

#[cfg(doctest)]
#[doc = include_str!("../docs/upgrading.md")]
struct Upgrading;
