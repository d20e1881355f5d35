//! Follows the frame boundaries of a stream, to refuse a long frame before h3 buffers it.

pub(super) const DATA: u64 = 0x00;
pub(super) const HEADERS: u64 = 0x01;
const GOAWAY: u64 = 0x07;
const CONTROL_STREAM: u64 = 0x00;

pub(super) struct FrameLimit {
    max: u64,
    state: State,
    integer: Integer,
    /// The stream ID in the latest `GOAWAY`, which h3 keeps to itself.
    pub(super) goaway: Option<u64>,
}

#[derive(Clone, Copy)]
enum State {
    StreamType,
    FrameType,
    Length { frame_type: u64 },
    Payload { left: u64 },
    GoAway { len: u64 },
}

impl FrameLimit {
    pub(super) fn request(max: u64) -> Self {
        Self { max, state: State::FrameType, integer: Integer::default(), goaway: None }
    }

    pub(super) fn unidirectional(max: u64) -> Self {
        Self { max, state: State::StreamType, integer: Integer::default(), goaway: None }
    }

    /// Reads the stream's next bytes, and says whether they keep to the limit.
    pub(super) fn admits(&mut self, mut bytes: &[u8]) -> bool {
        while let [byte, rest @ ..] = bytes {
            if let State::Payload { left } = self.state {
                let skipped = left.min(bytes.len() as u64);
                bytes = &bytes[skipped as usize..];
                self.state = payload(left - skipped);
                continue;
            }
            // A `GOAWAY` that is not exactly one integer is left for h3 to refuse.
            if let State::GoAway { len } = self.state
                && self.integer.is_between()
                && len != 1 << (byte >> 6)
            {
                self.state = payload(len);
                continue;
            }
            bytes = rest;
            let Some(value) = self.integer.push(*byte) else {
                continue;
            };
            self.state = match self.state {
                State::StreamType if value == CONTROL_STREAM => State::FrameType,
                // h3 does not read frames from other streams.
                State::StreamType => payload(u64::MAX),
                State::Length { frame_type } if frame_type != DATA && value > self.max => {
                    return false;
                }
                State::Length { frame_type: GOAWAY } if value > 0 => State::GoAway { len: value },
                State::GoAway { .. } => {
                    self.goaway = Some(value);
                    State::FrameType
                }
                State::Length { .. } => payload(value),
                State::FrameType | State::Payload { .. } => State::Length { frame_type: value },
            };
        }
        true
    }
}

/// A variable-length integer that is being read: its value so far, and the bytes to come.
#[derive(Default)]
pub(super) struct Integer(Option<(u64, u8)>);

impl Integer {
    /// Returns the value with its last byte.
    pub(super) fn push(&mut self, byte: u8) -> Option<u64> {
        let (value, left) = match self.0 {
            Some((value, left)) => (value << 8 | u64::from(byte), left - 1),
            None => (u64::from(byte & 0x3f), (1 << (byte >> 6)) - 1),
        };
        self.0 = (left > 0).then_some((value, left));
        (left == 0).then_some(value)
    }

    /// No integer is half read.
    pub(super) fn is_between(&self) -> bool {
        self.0.is_none()
    }
}

fn payload(left: u64) -> State {
    if left == 0 { State::FrameType } else { State::Payload { left } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_data_frames_may_be_long_however_the_bytes_are_cut() {
        let fine = [&[1, 3, 9, 9, 9, 0x21, 0, 0, 0x41, 0x00][..], &[1; 256]].concat();
        let too_long = [&fine[..], &[0x40, 1, 0x80, 0, 0, 101]].concat();
        for step in 1..20 {
            for (bytes, expected) in [(&fine, true), (&too_long, false)] {
                let mut limit = FrameLimit::request(100);
                assert_eq!(bytes.chunks(step).all(|chunk| limit.admits(chunk)), expected);
            }
        }
        assert!(!FrameLimit::unidirectional(100).admits(&[0, 4, 0x40, 101]));
        assert!(FrameLimit::unidirectional(100).admits(&[2, 4, 0x40, 101]));
    }
}
