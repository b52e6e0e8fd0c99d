//! The public API, as a list. A release may add lines to `api.txt`, and must never change or remove one.
//! `UPDATE_EXPECT=1 cargo test --workspace --test api` writes it again.

use std::collections::BTreeSet;
use std::path::Path;

use quote::ToTokens;
use syn::{Attribute, Fields, ImplItem, Item, Visibility};
use vkinfer::*;

fn items(path: &Path) -> Vec<Item> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| items(&entry.unwrap().path())).collect(),
        Err(_) => syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap().items,
    }
}

fn text(tokens: impl ToTokens) -> String {
    let spaced = tokens.to_token_stream().to_string().replace("mut self", "mut_self").replace("(mut_self", "(self");
    let tight = [" :: ", " <", "< ", " >", " ,", " :", " ;", "& ", " (", "# "];
    let text = tight.iter().fold(spaced, |text, mark| text.replace(mark, mark.trim()));
    text.replace("mut_self", "mut self").replace(",)", ")")
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

/// A line for each derived trait, and for being open to more fields or variants.
fn promises(attributes: &[Attribute]) -> Vec<String> {
    let lines = |attribute: &Attribute| match text(attribute.path()).as_str() {
        "derive" => {
            let traits = text(&attribute.meta.require_list().unwrap().tokens);
            traits.split(", ").map(|name| format!("impl {name}")).collect()
        }
        "non_exhaustive" => vec![text(attribute)],
        _ => Vec::new(),
    };
    attributes.iter().flat_map(lines).collect()
}

fn fields(fields: &Fields, all: bool) -> Vec<String> {
    let shown = fields.iter().filter(|field| all || is_public(&field.vis));
    shown.map(|field| format!(".{}: {}", field.ident.as_ref().map_or("0".into(), text), text(&field.ty))).collect()
}

/// The name that an item belongs to, and what it lets a program do.
fn describe(item: &Item) -> Option<(String, Vec<String>)> {
    Some(match item {
        Item::Fn(item) if is_public(&item.vis) => (text(&item.sig.ident), vec![text(&item.sig)]),
        Item::Type(item) if is_public(&item.vis) => {
            (text(&item.ident), vec![format!("{} = {}", text(&item.generics), text(&item.ty))])
        }
        Item::Struct(item) if is_public(&item.vis) => {
            (text(&item.ident), [promises(&item.attrs), fields(&item.fields, false)].concat())
        }
        Item::Enum(item) if is_public(&item.vis) => {
            let variants = item.variants.iter().flat_map(|variant| {
                let details = [vec![String::new()], promises(&variant.attrs), fields(&variant.fields, true)].concat();
                details.into_iter().map(|detail| format!("::{} {detail}", variant.ident).trim().to_owned())
            });
            (text(&item.ident), variants.chain(promises(&item.attrs)).collect())
        }
        Item::Impl(item) => {
            let members = item.items.iter().filter_map(|member| match member {
                ImplItem::Fn(method) if is_public(&method.vis) => Some(text(&method.sig)),
                ImplItem::Type(kind) => Some(text(kind)),
                _ => None,
            });
            let name = |(_, path, _): &(_, syn::Path, _)| format!("impl {}", text(path.segments.last()));
            (text(&item.self_ty), members.chain(item.trait_.as_ref().map(name)).collect())
        }
        _ => return None,
    })
}

#[test]
fn the_api_is_the_released_one() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut lines = BTreeSet::new();
    for item in items(&crates.join("vkinfer/src/lib.rs")) {
        let Item::Use(syn::ItemUse { vis: Visibility::Public(_), tree, .. }) = item else { continue };
        let tree = text(tree);
        let (origin, names) = tree.split_once("::").unwrap();
        let exported = BTreeSet::from_iter(names.split(['{', '}', ',', ' ']));
        // An item is re-exported from one of the library's own modules, or from the crate that defines it.
        let source = crates.join(origin.strip_prefix("vkinfer_").unwrap_or("vkinfer")).join("src");
        let described = items(&source).into_iter().filter_map(|item| describe(&item));
        for (name, promises) in described.filter(|(name, _)| exported.contains(name.as_str())) {
            lines.extend(promises.iter().map(|line| format!("{name}  {line}\n")));
        }
    }
    // Programs cannot name this trait, so they cannot call it.
    lines.remove("Error  impl MakeError\n");
    expect_test::expect_file!["api.txt"].assert_eq(&String::from_iter(lines));
}

/// This holds if it compiles: no signature shows these traits.
const _: fn(Generation, PendingEmbedding) = |mut generation, embedding| {
    fn is_shared<T: Send + Sync + 'static>() {}
    fn is_sent(_: impl Send) {}
    is_shared::<(Engine, EngineBuilder, Generation, Canceller, PendingEmbedding, Plan, Machine, ModelFile, Checkup)>();
    is_shared::<(Error, Sampling, Message, ChatOptions, Completion, Piece, Status, Stage, DeviceInfo)>();
    is_sent(generation.next_piece());
    is_sent((generation.finish(), embedding.finish()));
};
