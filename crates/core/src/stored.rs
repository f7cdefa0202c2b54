//! Gives a type a stored form of its own, so that a rename in memory does not change a format.

/// Declares the type as which a struct or an enum is stored, and converts to and from it.
///
/// Each row has the stored name on the left, and the name in memory on the right. The fields after
/// `except` are not stored, and are read back as their defaults. The table does not compile unless
/// it covers the whole type.
///
/// A new row needs `#[serde(default)]`, unless it is an `Option`. Any other change to the left side
/// or to a type is a new format, which needs a migration in `remuster-store`.
macro_rules! stored {
    (
        struct $name:ident {
            $($(#[$attribute:meta])* $key:literal => $field:ident: $type:ty,)*
        } $(except { $($transient:ident),+ })?
    ) => {
        const _: () = {
            type InMemory = $name;
            #[derive(serde::Serialize, serde::Deserialize)]
            #[serde(remote = "InMemory")]
            struct Stored {
                $($(#[$attribute])* #[serde(rename = $key)] $field: $type,)*
                $($(#[serde(skip)] $transient: (),)+)?
            }
            stored!(@convert $name);
        };
    };
    (
        enum $name:ident {
            $($key:literal => $variant:ident
                $(($($item:ty),+))?
                $({ $($(#[$attribute:meta])* $field_key:literal => $field:ident: $type:ty),+ })?,
            )*
        }
    ) => {
        const _: () = {
            type InMemory = $name;
            #[derive(serde::Serialize, serde::Deserialize)]
            #[serde(remote = "InMemory")]
            enum Stored {
                $(#[serde(rename = $key)] $variant
                    $(($($item),+))?
                    $({ $($(#[$attribute])* #[serde(rename = $field_key)] $field: $type),+ })?,
                )*
            }
            stored!(@convert $name);
        };
    };
    (@convert $name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                Stored::serialize(self, serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Stored::deserialize(deserializer)
            }
        }
    };
}
