//! Frames, written byte by byte.

pub(crate) fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &(payload.len() as u32 | 0b10 << 30).to_be_bytes(), payload].concat()
}

pub(crate) fn data(payload: &[u8]) -> Vec<u8> {
    frame(0, payload)
}

pub(crate) fn headers(fields: &[&[u8]]) -> Vec<u8> {
    frame(1, &[&[0, 0], &fields.concat()[..]].concat())
}

pub(crate) fn field(name: &str, value: &str) -> Vec<u8> {
    [string(0x20, 7, name), string(0, 127, value)].concat()
}

/// The head of a `GET`, with further fields.
pub(crate) fn get(path: &str, fields: &[(&str, &str)]) -> Vec<u8> {
    let pseudo =
        [(":method", "GET"), (":scheme", "https"), (":authority", "a.test"), (":path", path)];
    let fields = pseudo.iter().chain(fields).flat_map(|(name, value)| field(name, value));
    headers(&[&fields.collect::<Vec<_>>()])
}

/// A `PRIORITY_UPDATE` for a request.
pub(crate) fn priority_update(stream: u16, priority: &str) -> Vec<u8> {
    let payload = [&(stream | 1 << 14).to_be_bytes(), priority.as_bytes()].concat();
    [vec![0x80, 0x0f, 0x07], frame(0, &payload)].concat()
}

/// A string of QPACK. Its length starts beside `flags`, in a prefix that can hold `most`.
fn string(flags: u8, most: usize, text: &str) -> Vec<u8> {
    let mut bytes = vec![flags | text.len().min(most) as u8];
    if let Some(mut rest) = text.len().checked_sub(most) {
        while rest >= 0x80 {
            bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        bytes.push(rest as u8);
    }
    bytes.extend(text.bytes());
    bytes
}
