//! Just enough HTTP/3 to ask for one file, and to compare its bytes as they come.

use anyhow::{Result, ensure};
use quinn_proto::{VarInt, coding::Codec};

/// The type of a control stream, and a SETTINGS frame with no settings.
pub(super) const CONTROL_STREAM: [u8; 3] = [0x00, 0x04, 0x00];
const DATA: u64 = 0x00;
const HEADERS: u8 = 0x01;
/// A frame with a path of this length still has a length of one byte.
const MOST_PATH_BYTES: usize = 40;

/// The HEADERS frame of a GET.
pub(super) fn request(path: &str) -> Result<Vec<u8>> {
    ensure!(path.len() <= MOST_PATH_BYTES, "the file's name is too long");
    // QPACK's prefix, and then `:method GET` and `:scheme https` from its static table.
    let mut fields = vec![0, 0, 0xd1, 0xd7];
    // These have a name from that table, `:authority` and `:path`, and a literal value.
    for (name, value) in [(0x50, "localhost"), (0x51, path)] {
        fields.extend([name, value.len() as u8]);
        fields.extend(value.bytes());
    }
    Ok([vec![HEADERS, fields.len() as u8], fields].concat())
}

/// Skips all frames but DATA. The body of an error differs from the file, so it voids the run too.
pub(super) struct Response<'a> {
    contents: &'a [u8],
    body_bytes: usize,
    /// The part that has come of the next frame's type and length.
    header: Vec<u8>,
    is_data: bool,
    bytes_left_in_frame: u64,
}

impl<'a> Response<'a> {
    pub(super) fn new(contents: &'a [u8]) -> Self {
        Self { contents, body_bytes: 0, header: Vec::new(), is_data: false, bytes_left_in_frame: 0 }
    }

    pub(super) fn body_bytes(&self) -> u64 {
        self.body_bytes as u64
    }

    /// Takes the next bytes of the response's stream.
    pub(super) fn read(&mut self, mut bytes: &[u8]) -> Result<()> {
        while let [first, rest @ ..] = bytes {
            if self.bytes_left_in_frame == 0 {
                self.extend_header(*first);
                bytes = rest;
                continue;
            }
            let len = self.bytes_left_in_frame.min(bytes.len() as u64);
            let (payload, rest) = bytes.split_at(len as usize);
            if self.is_data {
                ensure!(
                    self.contents[self.body_bytes..].starts_with(payload),
                    "the run is void: a response differs from the file after {} bytes",
                    self.body_bytes
                );
                self.body_bytes += payload.len();
            }
            self.bytes_left_in_frame -= len;
            bytes = rest;
        }
        Ok(())
    }

    fn extend_header(&mut self, byte: u8) {
        self.header.push(byte);
        let mut header = &self.header[..];
        if let Ok(kind) = VarInt::decode(&mut header)
            && let Ok(len) = VarInt::decode(&mut header)
        {
            self.is_data = kind.into_inner() == DATA;
            self.bytes_left_in_frame = len.into_inner();
            self.header.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// HEADERS, an empty frame of a reserved type, DATA with a length of two bytes, and more DATA.
    const STREAM: &[u8] = b"\x01\x03\x00\x00\xd9\x21\x00\x00\x40\x03abc\x00\x02de";

    #[test]
    fn a_body_is_compared_however_its_stream_is_cut() {
        for len in 1..=STREAM.len() {
            let read = |contents| {
                let mut response = Response::new(contents);
                STREAM.chunks(len).try_for_each(|chunk| response.read(chunk))?;
                anyhow::Ok(response.body_bytes())
            };
            assert_eq!(read(b"abcdefg").unwrap(), 5);
            assert!(read(b"abcdX").is_err() && read(b"abcd").is_err());
        }
    }
}
