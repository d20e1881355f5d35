//! The priority that a client gives a response (RFC 9218, section 4).

use std::convert::Infallible;

use http::{HeaderMap, HeaderName};
use sfv::{
    BareItemFromInput, KeyRef, Parser,
    visitor::{DictionaryVisitor, EntryVisitor, Ignored, InnerListVisitor, ItemVisitor},
};

static PRIORITY: HeaderName = HeaderName::from_static("priority");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Priority {
    /// From 0, the most urgent, to [`LEAST_URGENT`](Self::LEAST_URGENT).
    pub(crate) urgency: u8,
    /// Whether the client can use a part of the response, and so wants it interleaved with others.
    pub(crate) is_incremental: bool,
}

impl Priority {
    pub(crate) const LEAST_URGENT: u8 = 7;
    /// What a field means by the parameters that it leaves out.
    const DEFAULT: Self = Self { urgency: 3, is_incremental: false };
    /// For a request that has no valid field. Such a client most likely knows nothing of
    /// priorities, and expects its parallel requests to move in parallel.
    const UNSIGNALLED: Self = Self { is_incremental: true, ..Self::DEFAULT };

    /// The priority of a request with these headers.
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        // Several lines make up one dictionary, in which the last value of each key counts.
        let mut priority = None;
        for line in headers.get_all(&PRIORITY) {
            priority = priority.unwrap_or(Self::DEFAULT).amend(line.as_bytes());
            if priority.is_none() {
                break;
            }
        }
        priority.unwrap_or(Self::UNSIGNALLED)
    }

    /// Returns `None` unless `field` is a dictionary of structured fields.
    pub(super) fn parse(field: &[u8]) -> Option<Self> {
        Self::DEFAULT.amend(field)
    }

    fn amend(self, field: &[u8]) -> Option<Self> {
        Parser::new(field).parse_dictionary_with_visitor(self).ok()
    }
}

impl<'de> DictionaryVisitor<'de> for Priority {
    type Out = Self;
    type Error = Infallible;

    fn entry(&mut self, key: &'de KeyRef) -> Result<impl EntryVisitor<'de>, Infallible> {
        // A value of the wrong type or range is ignored, but still replaces an earlier one.
        Ok(match key.as_str() {
            "u" => {
                self.urgency = Self::DEFAULT.urgency;
                Some(Parameter::Urgency(&mut self.urgency))
            }
            "i" => {
                self.is_incremental = Self::DEFAULT.is_incremental;
                Some(Parameter::Incremental(&mut self.is_incremental))
            }
            _ => None,
        })
    }

    fn finish(self) -> Result<Self, Infallible> {
        Ok(self)
    }
}

/// Where the value of a known key goes.
enum Parameter<'a> {
    Urgency(&'a mut u8),
    Incremental(&'a mut bool),
}

impl Parameter<'_> {
    fn set(self, item: &BareItemFromInput<'_>) {
        match (self, item) {
            (Self::Urgency(urgency), &BareItemFromInput::Integer(value)) => {
                if let Ok(value @ ..=Priority::LEAST_URGENT) = u8::try_from(value) {
                    *urgency = value;
                }
            }
            (Self::Incremental(flag), &BareItemFromInput::Boolean(value)) => *flag = value,
            _ => {}
        }
    }
}

impl<'de> EntryVisitor<'de> for Parameter<'_> {
    type Error = Infallible;

    fn item(self) -> Result<impl ItemVisitor<'de>, Infallible> {
        Ok(move |item: BareItemFromInput<'de>| {
            self.set(&item);
            Ok::<_, Infallible>(Ignored)
        })
    }

    fn inner_list(self) -> Result<impl InnerListVisitor<'de>, Infallible> {
        Ok(Ignored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_read_as_a_dictionary_and_what_is_unknown_is_ignored() {
        for (lines, urgency, is_incremental) in [
            (&[][..], 3, true),
            (&[""], 3, false),
            (&["u=0"], 0, false),
            (&["u=7, i"], 7, true),
            (&["i=?0,u=1;a=b, x=(1 2), y=\"u=5, i\""], 1, false),
            (&["u=1, u=2"], 2, false),
            (&["u=1, u=8, i=1"], 3, false),
            (&["u=-1, i=(?1)"], 3, false),
            (&["u=1.0"], 3, false),
            (&["u=1", "i"], 1, true),
            (&["u=1,"], 3, true),
            (&["U=1", "u=1"], 3, true),
        ] {
            let headers = lines.iter().map(|line| (PRIORITY.clone(), line.parse().unwrap()));
            let expected = Priority { urgency, is_incremental };
            assert_eq!(Priority::of(&headers.collect()), expected, "{lines:?}");
        }
    }
}
