//! Stacks on a simulated path, and a peer whose segments are made by hand.

mod forgeries;
mod handshakes;
mod peers;
mod replays;
mod scripted;
mod simulation;
mod timeouts;
mod transfers;
