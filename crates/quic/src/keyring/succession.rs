//! Passing a keyring to the next process on the same port.
//!
//! Both go on making IDs under the same keys. Their generations keep those apart, but the numbers
//! of generations are used again. So the successor counts from a point that its predecessor, once
//! frozen, will not reach.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
};

use super::{
    Frozen, KEPT_KEYS, KEPT_KEYS_WITH_OLDER, Key, Keyring, LENGTH_CHANGED, Nonces, Secrets,
};
use crate::{connection_ids::ConnectionIds, invalid_input, owner::GENERATIONS};

/// The unroutable IDs that a successor skips, for its predecessor to use.
const UNROUTABLE_RESERVE: u64 = 1 << 10;

/// All that a successor needs to go on with a keyring. It is secret.
#[derive(Clone)]
pub(crate) struct Inheritance {
    /// The entropy behind the keyring's own secrets.
    pub(crate) entropy: [u8; 32],
    /// Where the count of unroutable IDs goes on.
    pub(crate) unroutable: u64,
    /// Newest first.
    pub(crate) keys: Vec<InheritedKey>,
}

/// One key of an [`Inheritance`].
#[derive(Clone)]
pub(crate) struct InheritedKey {
    /// The key and its format.
    pub(crate) codec: ConnectionIds,
    /// Selects the random point at which its nonces began.
    pub(crate) label: u64,
    /// Where each worker's count goes on.
    pub(crate) count: u64,
}

impl Keyring {
    /// Puts `generation` in every ID, which leaves a 128th of the nonces. Call this before any ID,
    /// router or generator has been made.
    pub(crate) fn set_generation(&self, generation: u8) {
        _ = self.state.generation.set(generation % GENERATIONS as u8);
    }

    /// The keyring as it is now. `None` until it has a generator.
    pub(crate) fn inheritance(&self) -> Option<Inheritance> {
        let secrets = self.state.secrets.get()?;
        let describe = |key: &Key| InheritedKey {
            codec: key.codec.clone(),
            label: key.nonces.version,
            count: self.next_count(key),
        };
        Some(Inheritance {
            entropy: secrets.entropy,
            unroutable: secrets.unroutable.counters.highest().saturating_add(UNROUTABLE_RESERVE),
            keys: self.keys().iter().map(describe).collect(),
        })
    }

    /// Like [`inheritance`](Self::inheritance), and keeps to it until [`thaw`](Self::thaw).
    ///
    /// A rotation waits until then. Each worker has the square root of a key's nonces left, and
    /// then makes unroutable IDs.
    pub(crate) fn freeze(&self) -> Option<Inheritance> {
        let mut frozen = self.frozen();
        *frozen = Some(Frozen { next: None });
        let inheritance = self.inheritance()?;
        for (key, inherited) in self.keys().iter().zip(&inheritance.keys) {
            key.nonces.limit.fetch_min(inherited.count, Ordering::AcqRel);
            key.nonces.promised.fetch_max(inherited.count, Ordering::AcqRel);
        }
        Some(inheritance)
    }

    /// Ends a [`freeze`](Self::freeze), once the successor has gone.
    pub(crate) fn thaw(&self) {
        let mut frozen = self.frozen();
        let mut keys = self.write_keys();
        for key in keys.iter() {
            key.nonces.limit.store(u64::MAX, Ordering::Release);
        }
        if let Some(Frozen { next: Some(codec) }) = frozen.take() {
            self.install(&mut keys, codec);
        }
    }

    /// Takes a predecessor's keys, before any ID has been made. The first call must also come
    /// before any generator.
    ///
    /// With `keep_own`, the key in use stays so, as if the predecessor had rotated to it. The
    /// other keys are kept until [`forget_older_processes`](Self::forget_older_processes).
    pub(crate) fn inherit(&self, inheritance: &Inheritance, keep_own: bool) -> io::Result<()> {
        let mut keys = self.write_keys();
        let own = keep_own.then(|| keys[0].codec.clone());
        let newest = inheritance.keys.first().ok_or_else(|| invalid_input("there is no key"))?;
        let mut codecs = inheritance.keys.iter().map(|key| &key.codec).chain(&own);
        if codecs.any(|codec| codec.id_len() != newest.codec.id_len()) {
            return Err(invalid_input(format!(
                "{LENGTH_CHANGED}: keep the lengths of the old process, or stop it first"
            )));
        }
        let secrets = self.state.secrets.get_or_init(|| Secrets::new(inheritance.entropy));
        secrets.unroutable.counters.raise(inheritance.unroutable);

        let mut inherited: Vec<Key> = Vec::new();
        for InheritedKey { codec, label, count } in
            inheritance.keys.iter().take(KEPT_KEYS_WITH_OLDER)
        {
            let same = inherited.iter().find(|key| key.codec.shares_nonces_with(codec));
            let nonces = same.map_or_else(|| Nonces::new(*label), |same| same.nonces.clone());
            nonces.counters.raise(*count);
            self.state.version.fetch_max(*label, Ordering::AcqRel);
            inherited.push(Key { codec: codec.clone(), nonces });
        }
        *keys = Arc::from(inherited);
        self.state.kept_keys.store(KEPT_KEYS_WITH_OLDER, Ordering::Relaxed);
        self.state.version.fetch_add(1, Ordering::AcqRel);
        if let Some(own) = own.filter(|own| *own != keys[0].codec) {
            self.install(&mut keys, own);
        }
        Ok(())
    }

    /// Goes back to the usual number of keys, once the last older process has ended.
    pub(crate) fn forget_older_processes(&self) {
        let mut keys = self.write_keys();
        self.state.kept_keys.store(KEPT_KEYS, Ordering::Relaxed);
        if keys.len() > KEPT_KEYS {
            self.state.version.fetch_add(1, Ordering::AcqRel);
            *keys = keys[..KEPT_KEYS].into();
        }
    }

    /// The count from which a successor goes on. The gap before it is for this process to use.
    fn next_count(&self, key: &Key) -> u64 {
        let used = key.nonces.counters.highest().max(key.nonces.promised.load(Ordering::Acquire));
        used.saturating_add(self.ids_per_worker(&key.codec).isqrt())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{generator::Generator, owner::Owner, router::Router};

    fn codec(key: u8) -> ConnectionIds {
        ConnectionIds::new(&[1, 2], [key; 16])
            .unwrap()
            .nonce_len(4)
            .unwrap()
            .config_id(key)
            .unwrap()
    }

    fn process(generation: u8, key: u8, inheritance: Option<Inheritance>) -> Generator {
        let keyring = Keyring::new(codec(key));
        keyring.set_generation(generation);
        if let Some(inheritance) = inheritance {
            keyring.inherit(&inheritance, true).unwrap();
        }
        Generator::new(&keyring, 3, [generation; 32])
    }

    fn owner(reader: &Generator, id: &[u8]) -> Option<Owner> {
        Router::new(&reader.keyring).owner(&[&[0x40], id].concat())
    }

    #[test]
    fn no_id_repeats_in_three_hundred_generations_and_each_names_its_maker() {
        let mut old = process(0, 0, None);
        let mut seen = HashSet::new();
        for round in 1..=300 {
            let generation = |round: usize| (round % GENERATIONS) as u8;
            let new = process(generation(round), 0, old.keyring.freeze());
            // More than a frozen keyring has left, so the last are unroutable.
            let ids: Vec<_> = (0..400).map(|_| old.generate()).collect();
            assert_eq!((ids[0][0] >> 5, ids[399][0] >> 5), (0, 0b111));
            for id in ids {
                assert!(seen.insert(id));
                assert_eq!(
                    owner(&new, &id),
                    Some(Owner { generation: generation(round - 1), worker: 3 })
                );
            }
            assert!((0..20).all(|_| seen.insert(new.generate())));
            old = new;
        }
    }

    #[test]
    fn every_key_is_kept_until_no_older_process_is_left() {
        let mut newest = process(0, 0, None);
        let first = newest.generate();
        for (generation, key) in (1..).zip([0, 0, 0, 0, 1, 1, 2, 3, 4]) {
            newest = process(generation, key, newest.keyring.freeze());
            assert_eq!(codec(key).decode(&newest.generate()), Some((vec![1, 2], 3)));
            assert!(owner(&newest, &first).is_some());
            assert_eq!(newest.keyring.keys().len(), usize::from(key) + 1);
        }
        newest.keyring.rotate(codec(5)).unwrap();
        assert!(owner(&newest, &first).is_some());
        newest.keyring.forget_older_processes();
        assert!(owner(&newest, &first).is_none() && newest.keyring.keys().len() == KEPT_KEYS);

        let longer = Keyring::new(codec(0).nonce_len(5).unwrap());
        let inheritance = newest.keyring.inheritance().unwrap();
        let error = longer.inherit(&inheritance, true).unwrap_err();
        assert!(error.to_string().starts_with(LENGTH_CHANGED), "{error}");
    }

    #[test]
    fn a_rotation_waits_for_the_thaw() {
        let old = process(0, 0, None);
        old.keyring.freeze();
        old.keyring.rotate(codec(1)).unwrap();
        assert_eq!(old.generate()[0] >> 5, 0);
        old.keyring.thaw();
        assert!((0..2000).all(|_| old.generate()[0] >> 5 == 1));
    }
}
