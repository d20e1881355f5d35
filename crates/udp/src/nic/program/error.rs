//! aya's errors as system errors.

use std::{error::Error, io};

/// Keeps aya's message, with the kind of the system error beneath it.
pub(super) fn os_error(error: impl Error + 'static) -> io::Error {
    let mut causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => io::Error::new(cause.kind(), format!("{error}: {cause}")),
        None => io::Error::other(error.to_string()),
    }
}
