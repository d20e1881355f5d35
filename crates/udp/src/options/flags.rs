//! How an option is spelt on the command line of `qxdp`.

/// The flag for one option.
#[derive(Clone, Copy, Debug)]
pub struct Flag {
    /// Its name, without the dashes.
    pub long: &'static str,
    /// What it takes.
    pub form: FlagForm,
    /// Its line in `--help`.
    pub help: &'static str,
    /// It is an error without `--interface`.
    pub needs_interface: bool,
}

/// What a flag takes, and so how it becomes the option's text.
#[derive(Clone, Copy, Debug)]
pub enum FlagForm {
    /// Nothing. It sets the option to this value.
    Switch(bool),
    /// The option's own text, which `--help` calls by this name.
    Value(&'static str),
    /// One of these words. The first is the default.
    Word(&'static [&'static str]),
    /// A size in MiB, without the unit.
    Mebibytes,
}

impl Flag {
    pub(super) const fn on(long: &'static str, help: &'static str) -> Self {
        Self::new(long, FlagForm::Switch(true), help)
    }

    pub(super) const fn off(long: &'static str, help: &'static str) -> Self {
        Self::new(long, FlagForm::Switch(false), help)
    }

    pub(super) const fn value(long: &'static str, name: &'static str, help: &'static str) -> Self {
        Self::new(long, FlagForm::Value(name), help)
    }

    pub(super) const fn word(
        long: &'static str,
        words: &'static [&str],
        help: &'static str,
    ) -> Self {
        Self::new(long, FlagForm::Word(words), help)
    }

    pub(super) const fn mebibytes(long: &'static str, help: &'static str) -> Self {
        Self::new(long, FlagForm::Mebibytes, help)
    }

    pub(super) const fn needing_interface(self) -> Self {
        Self { needs_interface: true, ..self }
    }

    const fn new(long: &'static str, form: FlagForm, help: &'static str) -> Self {
        Self { long, form, help, needs_interface: false }
    }
}
