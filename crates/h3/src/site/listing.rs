//! The page that lists a folder. It is written as it is sent, from names that take far less room.

use std::{fmt::Write, io, ops::Range};

use cap_std::fs::MetadataExt;
use time::OffsetDateTime;

use super::{
    folder::Subfolder,
    target::{Target, encode, is_hidden},
};
use crate::budget::{Amount, Charge};

/// The most names on one page.
const MAX_ENTRIES: usize = 10_000;
const MAX_NAME_BYTES: usize = 255;
/// The memory for a full page of the longest names, with the longest title.
pub(super) const MAX_MEMORY_BYTES: usize =
    with_slack(MAX_ENTRIES * (size_of::<Entry>() + MAX_NAME_BYTES)) + (64 << 10);

#[derive(Clone)]
struct Entry {
    is_file: bool,
    /// Where the name lies in the listing's names.
    name: Range<u32>,
    /// The size and the Unix time of modification, unless it is a link that leads nowhere.
    details: Option<(u64, i64)>,
}

pub(super) struct Listing {
    entries: Box<[Entry]>,
    /// All names, end to end. An allocation for each would take memory that no charge shows.
    names: Box<[u8]>,
    /// The next entry to write. One past the last stands for the end of the page.
    next: usize,
    /// Text that has been written and not yet taken.
    pending: Vec<u8>,
    is_cut: bool,
    len: u64,
    _charge: Charge,
}

impl Listing {
    /// This may wait for the disk. `charge` is for [`MAX_MEMORY_BYTES`].
    pub(super) fn read(
        folder: &Subfolder,
        target: &Target,
        hide_dotfiles: bool,
        mut charge: Charge,
    ) -> io::Result<Self> {
        let mut entries = Vec::new();
        let mut names = Vec::new();
        for entry in folder.dir.entries()? {
            let entry = entry?;
            let name = entry.file_name();
            if hide_dotfiles && is_hidden(target.names.len(), name.as_encoded_bytes()) {
                continue;
            }
            let follow = |own: cap_std::fs::Metadata| {
                if own.is_symlink() { folder.follow(name.as_ref()) } else { Ok(own) }
            };
            let metadata = entry.metadata().and_then(follow).ok();
            let start = names.len() as u32;
            names.extend_from_slice(name.as_encoded_bytes());
            entries.push(Entry {
                is_file: !metadata.as_ref().is_some_and(|metadata| metadata.is_dir()),
                name: start..names.len() as u32,
                details: metadata.map(|metadata| (metadata.len(), metadata.mtime())),
            });
            if entries.len() > MAX_ENTRIES {
                break;
            }
        }
        entries.sort_unstable_by_key(|entry| (entry.is_file, entry.name(&names)));
        let is_cut = entries.len() > MAX_ENTRIES;
        entries.truncate(MAX_ENTRIES);
        // A copy has the exact size, where an allocator may shrink a buffer only in name.
        let entries: Box<[Entry]> = entries[..].into();
        let names: Box<[u8]> = names[..].into();

        let head = head(target);
        // The last term is for the row that is pending.
        let memory = with_slack(size_of_val(&*entries) + names.len()) + head.len() + (4 << 10);
        charge.shrink_to(Amount::of_memory(memory));
        let rows: usize = entries.iter().map(|entry| entry.row(&names).len()).sum();
        let len = (head.len() + rows + foot(is_cut).len()) as u64;
        Ok(Self { entries, names, next: 0, pending: head.into(), is_cut, len, _charge: charge })
    }

    /// The length of the whole page.
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// The next `size` bytes of the page, or what is left of it.
    pub(super) fn render(&mut self, size: usize) -> Vec<u8> {
        let mut chunk = Vec::with_capacity(size);
        loop {
            let taken = self.pending.len().min(size - chunk.len());
            chunk.extend(self.pending.drain(..taken));
            if chunk.len() == size || self.next > self.entries.len() {
                return chunk;
            }
            let text = match self.entries.get(self.next) {
                Some(entry) => entry.row(&self.names),
                None => foot(self.is_cut),
            };
            self.pending = text.into();
            self.next += 1;
        }
    }
}

impl Entry {
    fn name<'a>(&self, names: &'a [u8]) -> &'a [u8] {
        &names[self.name.start as usize..self.name.end as usize]
    }

    fn row(&self, names: &[u8]) -> String {
        let name = self.name(names);
        let slash = if self.is_file { "" } else { "/" };
        let mut row =
            format!("<tr><td><a href=\"{}{slash}\">{}{slash}</a><td>", encode(name), escape(name));
        if let Some((size, modified)) = self.details {
            if let Ok(time) = OffsetDateTime::from_unix_timestamp(modified) {
                _ = write!(row, "{} {:02}:{:02}", time.date(), time.hour(), time.minute());
            }
            if self.is_file {
                _ = write!(row, "<td>{size}");
            }
        }
        row + "\n"
    }
}

/// An allocator rounds a large buffer up by as much as a quarter.
const fn with_slack(bytes: usize) -> usize {
    bytes + bytes / 4
}

fn head(target: &Target) -> String {
    let mut title = String::from("/");
    for name in &target.names {
        _ = write!(title, "{}/", escape(name));
    }
    let parent = if target.names.is_empty() { "" } else { "<tr><td><a href=\"../\">../</a>\n" };
    format!(
        "<!doctype html>\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{title}</title>\n<style>th,td{{text-align:left;padding-right:2em}}td:first-child{{overflow-wrap:anywhere}}\
         :is(th,td):nth-child(2){{white-space:nowrap}}:is(th,td):nth-child(3){{text-align:right}}</style>\n\
         <h1>{title}</h1>\n<table>\n<tr><th>Name<th>Modified (UTC)<th>Bytes\n{parent}"
    )
}

fn foot(is_cut: bool) -> String {
    if is_cut {
        format!("</table>\n<p>Only {MAX_ENTRIES} entries are shown.\n")
    } else {
        "</table>\n".into()
    }
}

fn escape(name: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(name).chars() {
        match character {
            '&' => text.push_str("&amp;"),
            '<' => text.push_str("&lt;"),
            '>' => text.push_str("&gt;"),
            '"' => text.push_str("&quot;"),
            '\'' => text.push_str("&#39;"),
            _ if character.is_control() => text.push(char::REPLACEMENT_CHARACTER),
            _ => text.push(character),
        }
    }
    text
}
