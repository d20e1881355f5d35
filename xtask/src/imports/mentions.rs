//! The paths that a module's code names, as they are written.

use std::collections::BTreeSet;

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::{
    Attribute, Meta, Token, UseTree, Visibility,
    punctuated::Punctuated,
    visit::{self, Visit},
};

pub(super) type Segments = Vec<String>;

#[derive(Default)]
pub(super) struct Mentions {
    /// Every path but those of re-exports.
    pub(super) paths: BTreeSet<Segments>,
    /// What each `use` brings in, and under which name. One in a block counts for the whole module.
    pub(super) aliases: Vec<(String, Segments)>,
    pub(super) globs: Vec<Segments>,
    /// Macros that are called by their bare name, which needs no `use`.
    pub(super) macros: BTreeSet<String>,
    /// The variables that the current function has bound so far, which hide items of their name.
    variables: Vec<String>,
}

impl Mentions {
    fn add(&mut self, path: Segments) {
        if !matches!(&path[..], [name] if self.variables.contains(name)) {
            self.paths.insert(path);
        }
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_re_export: bool) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_re_export);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree, is_re_export);
                }
                return;
            }
            UseTree::Glob(_) => {
                self.paths.extend((!is_re_export).then(|| path.clone()));
                return self.globs.push(path);
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        path.extend((last != "self").then(|| last.to_string()));
        self.paths.extend((!is_re_export).then(|| path.clone()));
        self.aliases.extend(alias.or(path.last().cloned()).map(|alias| (alias, path)));
    }

    /// Finds what looks like a path in the arguments of a macro or an attribute.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, after @ ..] = rest {
            rest = after;
            match (first, after) {
                (TokenTree::Group(group), _) => self.add_tokens(group.stream()),
                (dot, [second, after @ ..]) if is(dot, '.') && is(second, '.') => rest = after,
                // A field or a method.
                (dot, [TokenTree::Ident(_), after @ ..]) if is(dot, '.') => rest = after,
                // The name of a field or an argument.
                (TokenTree::Ident(_), [TokenTree::Punct(next), ..])
                    if next.as_char() == ':' && next.spacing() == Spacing::Alone => {}
                (TokenTree::Ident(name), _) => {
                    let mut path = vec![name.to_string()];
                    while let [first, second, TokenTree::Ident(name), after @ ..] = rest
                        && is(first, ':')
                        && is(second, ':')
                    {
                        path.push(name.to_string());
                        rest = after;
                    }
                    self.add(path);
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Mentions {
    fn visit_item(&mut self, item: &syn::Item) {
        use syn::Item::*;
        let attributes = match item {
            Const(item) => &item.attrs[..],
            Enum(item) => &item.attrs,
            Fn(item) => &item.attrs,
            Impl(item) => &item.attrs,
            Macro(item) => &item.attrs,
            Static(item) => &item.attrs,
            Struct(item) => &item.attrs,
            Trait(item) => &item.attrs,
            Type(item) => &item.attrs,
            Use(item) => &item.attrs,
            _ => &[],
        };
        if !is_test_only(attributes) {
            let outer = self.variables.len();
            visit::visit_item(self, item);
            self.variables.truncate(outer);
        }
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        if !is_test_only(&function.attrs) {
            let outer = self.variables.len();
            visit::visit_impl_item_fn(self, function);
            self.variables.truncate(outer);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_use(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        match pattern.ident.to_string() {
            constant if constant.starts_with(char::is_uppercase) => self.add(vec![constant]),
            variable => self.variables.push(variable),
        }
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.add(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.macros.extend(call.path.get_ident().map(ToString::to_string));
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        if let Meta::List(list) = &attribute.meta {
            self.add_tokens(list.tokens.clone());
        }
    }
}

pub(super) fn is_test_only(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|attribute| attribute.parse_args().is_ok_and(|condition| needs_test(&condition)))
}

fn needs_test(condition: &Meta) -> bool {
    match condition {
        Meta::List(list) if list.path.is_ident("all") => list
            .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
            .is_ok_and(|conditions| conditions.iter().any(needs_test)),
        _ => condition.path().is_ident("test"),
    }
}

fn is(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}
