//! Finding a datagram's worker, held against a keyring that caches nothing.

#![no_main]

use qxdp_quic::{ConnectionIds, Generator, Keyring, Router};

type Input<'a> = (u8, u8, Vec<(u8, u8, &'a [u8])>);

libfuzzer_sys::fuzz_target!(|input: Input<'_>| {
    let (host_len, nonce_len, steps) = input;
    let host_id = vec![1; usize::from(host_len % 16)];
    let codec =
        |key| ConnectionIds::new(&host_id, [key; 16])?.nonce_len(usize::from(nonce_len % 20));
    let Ok(first) = codec(0) else { return };
    let keyring = Keyring::new(first);
    let mut router = Router::new(&keyring);
    Generator::new(&keyring, u8::MAX, [1; 32]);

    for (action, value, bytes) in steps {
        let id = match bytes {
            [0x80..=0xff, _, _, _, _, len, rest @ ..] => rest.get(..usize::from(*len)),
            [0..0x80, rest @ ..] => rest.get(..keyring.id_len()),
            _ => None,
        };
        assert_eq!(router.worker(bytes), id.and_then(|id| keyring.worker(id)));

        if action % 4 == 0 {
            keyring.rotate(codec(value).unwrap().config_id(value % 7).unwrap()).unwrap();
            continue;
        }
        let id = Generator::new(&keyring, value, [1; 32]).generate();
        let long_header = [action, 0, 0, 0, 1, id.len() as u8];
        let header = if action < 0x80 { &long_header[..1] } else { &long_header[..] };
        assert_eq!(router.worker(&[header, &id, bytes].concat()), Some(value.into()));
    }
});
