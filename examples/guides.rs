//! The examples are the programs beside this file. This only compiles the code in three guides.

#[cfg(doctest)]
#[doc = include_str!("../docs/upgrading.md")]
struct Upgrading;

#[cfg(doctest)]
#[doc = include_str!("../docs/scaling.md")]
struct Scaling;

#[cfg(doctest)]
#[doc = include_str!("../docs/tcp.md")]
struct Tcp;
