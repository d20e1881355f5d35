//! Follows the frame boundaries of a stream, to refuse a long frame before h3 buffers it.

const DATA: u64 = 0x00;
const CONTROL_STREAM: u64 = 0x00;

pub(super) struct FrameLimit {
    max: u64,
    state: State,
    /// The integer being read: its value so far, and the bytes to come.
    integer: Option<(u64, u8)>,
}

#[derive(Clone, Copy)]
enum State {
    StreamType,
    FrameType,
    Length { frame_type: u64 },
    Payload { left: u64 },
}

impl FrameLimit {
    pub(super) fn request(max: u64) -> Self {
        Self { max, state: State::FrameType, integer: None }
    }

    pub(super) fn unidirectional(max: u64) -> Self {
        Self { max, state: State::StreamType, integer: None }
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
            bytes = rest;
            let Some(value) = self.read_integer(*byte) else {
                continue;
            };
            self.state = match self.state {
                State::StreamType if value == CONTROL_STREAM => State::FrameType,
                // h3 does not read frames from other streams.
                State::StreamType => payload(u64::MAX),
                State::Length { frame_type } if frame_type != DATA && value > self.max => {
                    return false;
                }
                State::Length { .. } => payload(value),
                State::FrameType | State::Payload { .. } => State::Length { frame_type: value },
            };
        }
        true
    }

    fn read_integer(&mut self, byte: u8) -> Option<u64> {
        let (value, left) = match self.integer {
            Some((value, left)) => (value << 8 | u64::from(byte), left - 1),
            None => (u64::from(byte & 0x3f), (1 << (byte >> 6)) - 1),
        };
        self.integer = (left > 0).then_some((value, left));
        (left == 0).then_some(value)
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
