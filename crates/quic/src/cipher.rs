//! QUIC-LB's first byte, and its encryption of the bytes after that.

use aes::{
    Aes128,
    cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit},
};

use crate::id::{ConnectionId, MAX_BODY};

#[derive(Clone)]
pub(crate) struct Cipher {
    aes: Aes128,
}

impl Cipher {
    pub(crate) fn new(key: [u8; 16]) -> Self {
        Self { aes: Aes128::new(&key.into()) }
    }

    /// Encrypts `body` in place, and makes an ID of it.
    pub(crate) fn seal(&self, config_id: u8, body: &mut [u8]) -> ConnectionId {
        match <&mut [u8; 16]>::try_from(&mut *body) {
            Ok(block) => self.aes.encrypt_block(block.into()),
            Err(_) => self.feistel(body, [1, 2, 3, 4]),
        }
        ConnectionId::new(first_byte(config_id, body.len()), body)
    }

    /// The body of `id`, padded with zeroes. `None` if its configuration or length is another.
    pub(crate) fn open(&self, config_id: u8, body_len: usize, id: &[u8]) -> Option<[u8; MAX_BODY]> {
        let sealed = id.strip_prefix(&[first_byte(config_id, body_len)]);
        let sealed = sealed.filter(|sealed| sealed.len() == body_len)?;
        let mut plain = [0; MAX_BODY];
        let body = &mut plain[..body_len];
        body.copy_from_slice(sealed);
        match <&mut [u8; 16]>::try_from(&mut *body) {
            Ok(block) => self.aes.decrypt_block(block.into()),
            Err(_) => self.feistel(body, [4, 3, 2, 1]),
        }
        Some(plain)
    }

    /// A number that looks random to anyone without the key, and differs for each `input`.
    pub(crate) fn derive(&self, input: u128) -> u128 {
        let mut block = input.to_le_bytes();
        self.aes.encrypt_block((&mut block).into());
        u128::from_le_bytes(block)
    }

    /// The draft's four passes. With an odd length, the halves share the middle byte.
    fn feistel(&self, body: &mut [u8], passes: [u8; 4]) {
        let (len, half) = (body.len(), body.len().div_ceil(2));
        let (left_bits, right_bits) = if len % 2 == 1 { (0xf0, 0x0f) } else { (0xff, 0xff) };
        let left = (0, half - 1, left_bits);
        let right = (len - half, 0, right_bits);
        for pass in passes {
            let ((from, from_edge, from_bits), (to, to_edge, to_bits)) =
                if pass % 2 == 1 { (left, right) } else { (right, left) };
            let mut block = [0; 16];
            block[..half].copy_from_slice(&body[from..][..half]);
            block[from_edge] &= from_bits;
            block[14] = len as u8;
            block[15] = pass;
            self.aes.encrypt_block((&mut block).into());
            block[to_edge] &= to_bits;
            body[to..][..half].iter_mut().zip(block).for_each(|(byte, mask)| *byte ^= mask);
        }
    }
}

fn first_byte(config_id: u8, body_len: usize) -> u8 {
    config_id << 5 | body_len as u8
}
