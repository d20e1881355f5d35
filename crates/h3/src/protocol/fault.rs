//! Why a stream cannot be read, in quinn's terms.

use quinn::{ReadError, VarInt};

use super::code::{Code, Violation};

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error(transparent)]
    Quic(#[from] ReadError),
    #[error(transparent)]
    Violation(#[from] Violation),
}

impl From<Code> for VarInt {
    fn from(code: Code) -> Self {
        Self::from_u64(code.0).unwrap_or(Self::MAX)
    }
}

impl From<VarInt> for Code {
    fn from(code: VarInt) -> Self {
        Self(code.into())
    }
}
