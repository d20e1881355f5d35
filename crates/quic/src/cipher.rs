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

    /// The draft's four-pass Feistel network, for a body that is not one AES block.
    ///
    /// Each pass encrypts one half, and XORs the result into the other.
    fn feistel(&self, body: &mut [u8], passes: [u8; 4]) {
        let len = body.len();
        let half_len = len.div_ceil(2);
        // With an odd length, the halves share the middle byte and each owns four of its bits.
        let (left_mask, right_mask) = if len % 2 == 1 { (0xf0, 0x0f) } else { (0xff, 0xff) };
        let left = Half { start: 0, inner_byte: half_len - 1, inner_mask: left_mask };
        let right = Half { start: len - half_len, inner_byte: 0, inner_mask: right_mask };
        for pass in passes {
            let (from, to) = if pass % 2 == 1 { (&left, &right) } else { (&right, &left) };
            let mut block = [0; 16];
            block[..half_len].copy_from_slice(&body[from.start..][..half_len]);
            block[from.inner_byte] &= from.inner_mask;
            block[14] = len as u8;
            block[15] = pass;
            self.aes.encrypt_block((&mut block).into());
            block[to.inner_byte] &= to.inner_mask;
            for (byte, mask) in body[to.start..][..half_len].iter_mut().zip(block) {
                *byte ^= mask;
            }
        }
    }
}

/// One half of a body, in the Feistel network.
struct Half {
    start: usize,
    /// The index, within the half, of the byte that is nearest to the other half.
    inner_byte: usize,
    /// The bits of that byte which belong to this half.
    inner_mask: u8,
}

fn first_byte(config_id: u8, body_len: usize) -> u8 {
    config_id << 5 | body_len as u8
}
