//! Stacks on a simulated path, and a peer whose segments are made by hand.

mod handshakes;
mod peers;
mod simulation;
mod transfers;
