kind: search
