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
    let name_len = if name.len() < 7 {
        vec![0x20 | name.len() as u8]
    } else {
        vec![0x27, name.len() as u8 - 7]
    };
    [&name_len, name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
}
