//! The examples are the programs beside this file. This only compiles the code in the guides.

#[cfg(doctest)]
#[doc = include_str!("../docs/migrating.md")]
struct Migrating;

#[cfg(doctest)]
#[doc = include_str!("../docs/upgrading.md")]
struct Upgrading;
