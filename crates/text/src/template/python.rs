//! Where Python, in which models' templates are written and tested, differs from MiniJinja.

use minijinja::value::ValueKind;
use minijinja::{Environment, State, Value};

/// As `repr` writes it: with an exponent of at least two digits, below 1e-4 and from 1e16 on.
pub(crate) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn as_text(value: &Value) -> Option<Value> {
    let is_float = value.is_number() && !value.is_integer();
    f64::try_from(value.clone()).ok().filter(|_| is_float).map(|number| float(number).into())
}

pub(crate) fn imitate(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, state, value| {
        minijinja::escape_formatter(out, state, as_text(value).as_ref().unwrap_or(value))
    });
    environment.add_filter("string", |state: &State, value: &Value| {
        minijinja::filters::string(state, as_text(value).as_ref().unwrap_or(value))
    });
    environment.add_filter("tojson", super::json::tojson);
    environment.add_test("iterable", |value: &Value| value.kind() != ValueKind::None && value.try_iter().is_ok());
}
