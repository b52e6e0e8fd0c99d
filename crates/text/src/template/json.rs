//! The `tojson` filter as Python's `json.dumps` writes it, which is what models saw in training.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    ascii: bool,
    sorted: bool,
}

pub(crate) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok());
    let [item_separator, key_separator] =
        separators.unwrap_or([if indent.is_some() { "," } else { ", " }, ": "].map(Into::into));
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style =
        Style { indent, item_separator, key_separator, ascii: flag("ensure_ascii")?, sorted: flag("sort_keys")? };
    options.assert_all_used()?;
    let json =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(style.write(&json, 0))
}

impl Style {
    fn write(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::Array(items) => {
                self.enclose('[', items.iter().map(|item| self.write(item, depth + 1)).collect(), ']', depth)
            }
            Json::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if self.sorted {
                    fields.sort_by_key(|(key, _)| *key);
                }
                let field = |(key, value): (&String, _)| {
                    self.write(&key.as_str().into(), 0) + &self.key_separator + &self.write(value, depth + 1)
                };
                self.enclose('{', fields.into_iter().map(field).collect(), '}', depth)
            }
            Json::Number(number) if number.is_f64() => super::python::float(number.as_f64().unwrap_or_default()),
            scalar if self.ascii => {
                let escape = |unit| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
                scalar.to_string().encode_utf16().map(escape).collect::<Vec<String>>().concat()
            }
            scalar => scalar.to_string(),
        }
    }

    fn enclose(&self, open: char, items: Vec<String>, close: char, depth: usize) -> String {
        let indent = self.indent.filter(|_| !items.is_empty());
        let [inner, outer] =
            [depth + 1, depth].map(|depth| indent.map_or_else(String::new, |n| format!("\n{}", " ".repeat(n * depth))));
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.item_separator)))
    }
}
