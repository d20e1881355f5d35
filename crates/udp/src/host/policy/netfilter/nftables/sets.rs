//! The sets and maps of nftables, as far as they bear on sorting a rule.

use std::{collections::HashMap, io, rc::Rc, sync::Arc};

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{EXPR_NAME, HEADER, Name, TABLE, dump, message_type, name_of, value};
use crate::host::{
    netlink::{Attributes, Netlink},
    policy::{netfilter::rule::Range, reader::Reader},
};

const GET_SET: u16 = message_type(libc::NFT_MSG_GETSET);
const GET_ELEMENTS: u16 = message_type(libc::NFT_MSG_GETSETELEM);

const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_DATA_TYPE: u16 = 6;
const SET_EXPR: u16 = 17;
const SET_EXPRESSIONS: u16 = 18;
const SET_ELEM_LIST_SET: u16 = 2;
const SET_ELEM_LIST_ELEMENTS: u16 = 3;
const SET_ELEM_KEY: u16 = 1;
const SET_ELEM_DATA: u16 = 2;
const SET_ELEM_FLAGS: u16 = 3;
const SET_ELEM_EXPR: u16 = 7;
const SET_ELEM_EXPRESSIONS: u16 = 11;

/// The messages of a set's dump that are read. Each has some hundred elements, or more. A list of
/// banned addresses can be huge, and a sample is enough to show whether its elements have limits.
const SAMPLE_MESSAGES: usize = 2;
/// The messages that are read of a verdict map, of which every element must be known.
const MAX_MAP_MESSAGES: usize = 256;

pub(super) struct Sets {
    /// The message that describes each set.
    declared: HashMap<Name, Vec<u8>>,
    read: HashMap<Name, Rc<Set>>,
    reader: Arc<Reader>,
}

pub(super) struct Set {
    /// A catch-all element has no range.
    pub(super) elements: Vec<Element>,
    /// `elements` is the whole set, and not a sample.
    pub(super) is_complete: bool,
    /// The set is part of its rule, and so cannot change.
    pub(super) is_anonymous: bool,
    /// At least one element has a limit or a quota.
    pub(super) has_limits: bool,
}

pub(super) struct Element {
    pub(super) range: Option<Range>,
    /// The attributes of what a map gives for it.
    pub(super) data: Vec<u8>,
}

impl Sets {
    pub(super) fn read(netlink: &mut Netlink, reader: &Arc<Reader>) -> io::Result<Self> {
        let mut declared = HashMap::new();
        for message in dump(netlink, GET_SET)? {
            declared.insert(name_of(&message, SET_NAME)?, message);
        }
        Ok(Self { declared, read: HashMap::new(), reader: reader.clone() })
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub(super) fn none() -> Self {
        Self { declared: HashMap::new(), read: HashMap::new(), reader: Arc::new(Reader::Direct) }
    }

    /// Reads a set's elements the first time that a rule refers to it.
    pub(super) fn get(&mut self, name: Name) -> io::Result<Rc<Set>> {
        if let Some(set) = self.read.get(&name) {
            return Ok(set.clone());
        }
        let set = self.read_elements(&name)?;
        Ok(self.insert(name, set))
    }

    pub(super) fn insert(&mut self, name: Name, set: Set) -> Rc<Set> {
        let set = Rc::new(set);
        self.read.insert(name, set.clone());
        set
    }

    fn read_elements(&self, name: &Name) -> io::Result<Set> {
        let declaration = self.declared.get(name).ok_or(io::ErrorKind::NotFound)?;
        let declaration = Attributes::after(HEADER, declaration);
        let has_verdicts = declaration.be32(SET_DATA_TYPE) == Some(libc::NFT_DATA_VERDICT);
        let most = if has_verdicts { MAX_MAP_MESSAGES } else { SAMPLE_MESSAGES };

        let mut messages = Vec::new();
        let [table, set] = [&name.table, &name.object].map(|text| [text.as_bytes(), &[0]].concat());
        let selection = [(TABLE, &table[..]), (SET_ELEM_LIST_SET, &set[..])];
        let each = |message: &[u8]| messages.push(message.to_vec());
        Netlink::privileged(NETLINK_NETFILTER, &self.reader)?.dump_first(
            most + 1,
            GET_ELEMENTS,
            &[name.family, 0, 0, 0],
            &selection,
            each,
        )?;
        Ok(Set::parse(declaration, &messages, messages.len() <= most))
    }
}

impl Set {
    /// `messages` are from the dump of its elements, and `is_complete` if they are the whole dump.
    pub(super) fn parse(
        declaration: Attributes<'_>,
        messages: &[Vec<u8>],
        is_complete: bool,
    ) -> Self {
        let flags = declaration.be32(SET_FLAGS).unwrap_or(0) as i32;
        let elements: Vec<_> = messages
            .iter()
            .flat_map(|message| {
                Attributes::after(HEADER, message).nested(SET_ELEM_LIST_ELEMENTS).iter()
            })
            .map(|(_, element)| Attributes::after(0, element))
            .collect();
        let element_has_limit =
            |element: &Attributes<'_>| has_limit(*element, SET_ELEM_EXPR, SET_ELEM_EXPRESSIONS);
        Self {
            elements: ranges(&elements, flags & libc::NFT_SET_INTERVAL != 0),
            is_complete,
            is_anonymous: flags & libc::NFT_SET_ANONYMOUS != 0,
            has_limits: has_limit(declaration, SET_EXPR, SET_EXPRESSIONS)
                || elements.iter().any(element_has_limit),
        }
    }
}

/// Whether an object has an expression that can refuse a packet, alone or in a list.
pub(super) fn has_limit(object: Attributes<'_>, single: u16, list: u16) -> bool {
    let listed = object.nested(list).iter().map(|(_, expression)| expression);
    listed.chain(object.bytes(single)).any(|expression| {
        let name = Attributes::after(0, expression).text(EXPR_NAME);
        !matches!(name.as_deref(), Some("counter" | "last"))
    })
}

/// In a set of intervals, each element lasts until the next, and a flagged one only ends another.
fn ranges(elements: &[Attributes<'_>], has_intervals: bool) -> Vec<Element> {
    let key = |element: Attributes<'_>| value(element, SET_ELEM_KEY);
    let mut keys: Vec<_> = elements.iter().filter_map(|&element| key(element)).collect();
    keys.sort_unstable();
    let last_value = |first: &Vec<u8>| {
        if !has_intervals {
            return first.clone();
        }
        match keys.get(keys.partition_point(|key| key <= first)) {
            Some(next) => predecessor(next.clone()),
            None => vec![0xff; first.len()],
        }
    };
    let is_end = |element: &Attributes<'_>| {
        element.be32(SET_ELEM_FLAGS).unwrap_or(0) & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0
    };
    let starts = elements.iter().filter(|element| !is_end(element));
    starts
        .map(|&element| Element {
            range: key(element).map(|first| (first.clone(), last_value(&first))),
            data: element.bytes(SET_ELEM_DATA).unwrap_or_default().into(),
        })
        .collect()
}

/// One less than a big-endian number, which is not zero.
fn predecessor(mut number: Vec<u8>) -> Vec<u8> {
    for byte in number.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    number
}
